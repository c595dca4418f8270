//! `+moments=8bit` and `+moments=4bit` in the command.

use super::*;

#[test]
fn packed_moments_shrink_the_state_and_the_checkpoint_on_any_number_of_threads() {
    let place = Place::new();
    let train = |recipe: &str, threads: usize| {
        place.train(&format!("--device cpu --width 64 --precision {recipe} --threads {threads}"))
    };
    let checkpoint = |run: &Run| run.read("checkpoints/step-00000003/tensors.safetensors");
    let state_bytes = |run: &Run| run.summary()["optimizer_bytes"].as_u64().unwrap() as usize;
    let in_fp32 = train("fp32", 1);
    // The block's four matrices are all that is large enough to pack.
    let packed = 2 * 12 * 64 * 64;
    for (recipe, bytes) in [
        ("fp32+moments=8bit", packed + packed / 64),
        ("fp32+moments=4bit", packed / 2 + packed / 32),
    ] {
        let run = train(recipe, 1);
        let saving = 4 * packed - bytes;
        assert_eq!(state_bytes(&run), state_bytes(&in_fp32) - saving);
        // The headers of the two files differ by a few digits.
        assert!((checkpoint(&run).len() + saving).abs_diff(checkpoint(&in_fp32).len()) < 256);
        assert!(checkpoint(&run) == checkpoint(&train(recipe, 3)));
    }
}
