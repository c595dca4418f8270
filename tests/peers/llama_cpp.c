// The calls of llama.cpp that llama_cpp.py needs, with plain arguments, so that Python need not
// know the layout of that library's structs.

#include <llama.h>
#include <stdio.h>
#include <string.h>

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
    if (level == GGML_LOG_LEVEL_ERROR)
        fputs(text, stderr);
}

struct llama_model* open_model(const char* path) {
    static ggml_backend_dev_t no_gpus[] = {NULL};
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.devices = no_gpus;
    return llama_model_load_from_file(path, params);
}

// Writes the logits of each of the `count` positions. The cache is FP32, so that it adds no error.
int compute_logits(struct llama_model* model, const int* ids, int count, float* logits) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = 256;
    // Larger batches would go to BLAS in FP32, and not to the kernels that generation uses.
    params.n_ubatch = 16;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context* context = llama_init_from_model(model, params);
    if (!context)
        return -1;
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = ids[i];
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    int status = llama_decode(context, batch);
    size_t classes = llama_vocab_n_tokens(llama_model_get_vocab(model));
    if (status == 0)
        memcpy(logits, llama_get_logits(context), count * classes * sizeof(float));
    llama_batch_free(batch);
    llama_free(context);
    return status;
}
