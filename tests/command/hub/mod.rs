//! `--from HUB_ID`, against a stand-in for the hub.

mod mock;
mod revisions;

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use super::*;
use mock::{Hub, Reply};

const EVAL: &str = "eval --device cpu --data text.txt --from";
const CACHED: &str = "cache/models--someone--micro";

/// A hub that serves a trained model as `someone/micro`, and a place with an empty cache.
struct Scene {
    place: Place,
    hub: Hub,
}

impl Scene {
    fn new() -> Self {
        let place = Place::new();
        let scene = Self { hub: Hub::serve(place.path("served")), place };
        scene.publish("micro");
        scene
    }

    fn publish(&self, name: &str) -> PathBuf {
        let folder = self.place.path("served").join(name);
        fs::create_dir_all(self.place.path("served")).unwrap();
        fs::rename(self.place.train("").0.join("model"), &folder).unwrap();
        folder
    }

    /// The command line that evaluates a model of the hub. `settings` override the usual ones.
    fn line(&self, settings: &str, model: &str) -> String {
        format!(
            "HF_HUB_OFFLINE=0 TRANSFORMERS_OFFLINE= no_proxy=127.0.0.1 NO_PROXY=127.0.0.1 \
             HF_HOME=home HF_TOKEN=secret HUGGING_FACE_HUB_TOKEN= HF_TOKEN_PATH= \
             HF_HUB_DISABLE_IMPLICIT_TOKEN= HF_HUB_CACHE=cache HUGGINGFACE_HUB_CACHE= \
             HF_ENDPOINT={} {settings} {EVAL} someone/{model}",
            self.hub.address
        )
    }

    /// Asserts that the fetched model scores as the served folder does, and gives what was said.
    #[track_caller]
    fn fetch(&self, settings: &str) -> String {
        let output = self.place.run(&self.line(settings, "micro")).1;
        assert_eq!(output.stdout, self.place.run(&format!("{EVAL} served/micro")).1.stdout);
        String::from_utf8(output.stderr).unwrap()
    }

    #[track_caller]
    fn refuses(&self, settings: &str, words: &[&str]) {
        self.place.refuses(&self.line(settings, "micro"), words);
    }

    fn empty_cache(&self) {
        fs::remove_dir_all(self.place.path("cache")).unwrap();
    }

    /// A file of the first commit, in the cache's folder `kind`.
    fn cached(&self, kind: &str, name: &str) -> PathBuf {
        self.place.path(CACHED).join(kind).join("1".repeat(40)).join(name)
    }

    fn weights(&self) -> Vec<u8> {
        fs::read(self.place.path("served/micro/model.safetensors")).unwrap()
    }

    fn weights_lock(&self) -> PathBuf {
        let etag = mock::etag(&self.weights());
        self.place.path(&format!("cache/.locks/models--someone--micro/{etag}.lock"))
    }

    /// The `Range` of each download of the weights since the last call.
    fn ranges(&self) -> Vec<Option<String>> {
        let requests = self.hub.requests().into_iter().filter(mock::Request::downloads_weights);
        requests.map(|mut request| request.headers.remove("range")).collect()
    }

    /// The tokens that the requests since the last call carried, without repeats.
    fn tokens(hub: &Hub) -> Vec<Option<String>> {
        let requests = hub.requests().into_iter();
        let mut tokens: Vec<_> = requests.map(|mut x| x.headers.remove("authorization")).collect();
        tokens.dedup();
        tokens
    }
}

fn bearer(token: &str) -> Vec<Option<String>> {
    vec![Some(format!("Bearer {token}"))]
}

#[test]
fn a_model_is_cached_as_python_caches_it_and_then_needs_no_network() {
    let scene = Scene::new();
    scene.fetch("");
    assert_eq!(Scene::tokens(&scene.hub), bearer("secret"));
    let main = fs::read_to_string(scene.place.path(CACHED).join("refs/main")).unwrap();
    assert_eq!(main, "1".repeat(40));
    assert!(scene.cached(".no_exist", "merges.txt").is_file());
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(scene.cached("snapshots", "model.safetensors")).unwrap(),
        PathBuf::from("../../blobs").join(mock::etag(&scene.weights()))
    );
    scene.fetch("");
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn a_tokenizer_is_fetched_without_the_weights_of_its_model() {
    let scene = Scene::new();
    let train = format!("train --device cpu {MICRO} --data text.txt --tokenizer");
    let line = scene.line("", "micro").replace(EVAL, &train);
    let want = scene.place.run(&format!("{train} served/micro")).bits();
    assert!(scene.place.run(&line).bits() == want);
    assert!(!scene.hub.requests().iter().any(mock::Request::is_for_weights));
    // The cache is not taken to have the whole model.
    scene.fetch("");
}

#[test]
fn a_cache_that_python_filled_in_part_is_completed() {
    let scene = Scene::new();
    scene.place.write("served/micro/generation_config.json", "{}");
    scene.fetch("");
    let kept = ["config.json", "model.safetensors", "tokenizer.json"];
    for file in fs::read_dir(scene.cached("snapshots", "")).unwrap().flatten() {
        if !kept.iter().any(|name| file.file_name() == *name) {
            fs::remove_file(file.path()).unwrap();
        }
    }
    fs::remove_dir_all(scene.place.path(CACHED).join(".no_exist")).unwrap();
    scene.hub.requests();

    // What is there serves while the hub does not.
    scene.fetch("HF_HUB_OFFLINE=1");
    scene.hub.spoil(|_, reply| *reply = Reply::new(403, ""));
    assert!(scene.fetch("").contains("Using the cached files"));

    scene.hub.spoil(|_, _| ());
    scene.fetch("");
    assert!(scene.cached("snapshots", "generation_config.json").is_file());
    assert!(scene.ranges().is_empty());
}

#[test]
fn main_moves_on_from_a_cached_commit_without_safetensors() {
    let scene = Scene::new();
    scene.hub.spoil(|request, reply| {
        if request.is_for_weights() {
            *reply = Reply::new(404, "").with("X-Error-Code", "EntryNotFound");
        }
    });
    scene.refuses("", &["pickle"]);
    let main = scene.place.path(CACHED).join("refs/main");
    fs::create_dir_all(main.parent().unwrap()).unwrap();
    fs::write(&main, "1".repeat(40)).unwrap();

    scene.hub.spoil(|_, _| ());
    scene.hub.move_main(&"2".repeat(40));
    scene.fetch("");
    assert_eq!(fs::read_to_string(main).unwrap(), "2".repeat(40));
}

#[test]
fn a_rate_limit_is_waited_out_aloud() {
    let scene = Scene::new();
    let mut limits = vec![("RateLimit", "\"resolvers\";r=0;t=3"), ("Retry-After", "3")];
    scene.hub.spoil(move |_, reply| {
        if let Some((name, value)) = limits.pop() {
            *reply = Reply::new(429, "").with(name, value);
        }
    });
    let start = Instant::now();
    assert_eq!(scene.fetch("").matches("Waiting 3 s").count(), 2);
    assert!(start.elapsed() >= Duration::from_secs(6));

    scene.empty_cache();
    scene.hub.spoil(|_, reply| *reply = Reply::new(429, "").with("Retry-After", 86400));
    scene.refuses("", &["429", "86400 s"]);
}

#[test]
fn a_download_that_is_cut_or_stalls_goes_on_from_where_it_stopped() {
    let scene = Scene::new();
    let weights = scene.weights();
    let resumed = [None, Some(format!("bytes={}-", weights.len() / 2))];
    for (stalls, ignores_range) in [(false, false), (true, false), (false, true)] {
        let weights = weights.clone();
        scene.hub.spoil(move |request, reply| {
            if request.downloads_weights() && request.header("range").is_none() {
                reply.sent /= 2;
                reply.stalls = stalls;
            } else if request.downloads_weights() && ignores_range {
                *reply = Reply::new(200, &weights[..]);
            }
        });
        scene.fetch("HF_HUB_DOWNLOAD_TIMEOUT=3");
        assert_eq!(scene.ranges(), resumed);
        scene.empty_cache();
    }

    // A later run takes up the part that this one leaves.
    scene.hub.spoil(|request, reply| match request.header("range") {
        None if request.downloads_weights() => reply.sent /= 2,
        None => {}
        Some(_) => *reply = Reply::new(403, "expired"),
    });
    scene.refuses("", &["someone/micro", "model.safetensors", "interrupted", "403"]);
    scene.hub.spoil(|_, _| ());
    scene.hub.requests();
    scene.fetch("");
    assert_eq!(scene.ranges(), resumed[1..]);
}

#[test]
fn an_error_page_is_never_kept_as_the_weights() {
    let scene = Scene::new();
    scene.hub.spoil(|request, reply| {
        if request.downloads_weights() {
            *reply = Reply::new(200, "<p>Sign in to this network");
        }
    });
    scene.refuses("", &["model.safetensors", "interrupted", "26 bytes"]);
    assert_eq!(scene.ranges(), [const { None }; 5]);
    scene.hub.spoil(|_, _| ());
    scene.fetch("");
}

#[test]
fn a_process_waits_for_anothers_download() {
    let scene = Scene::new();
    fs::create_dir_all(scene.weights_lock().parent().unwrap()).unwrap();
    let lock = fs::File::create(scene.weights_lock()).unwrap();
    lock.lock().unwrap();
    std::thread::scope(|scope| {
        let runs = [(); 2].map(|()| scope.spawn(|| scene.fetch("")));
        let mut arrived = 0;
        while arrived < 2 && !runs.iter().any(|run| run.is_finished()) {
            std::thread::sleep(Duration::from_millis(50));
            arrived += scene.hub.requests().iter().filter(|x| x.is_for_weights()).count();
        }
        std::thread::sleep(Duration::from_secs(1));
        assert!(scene.ranges().is_empty());
        lock.unlock().unwrap();
    });
    assert_eq!(scene.ranges(), [None]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_cache_may_be_shared_by_a_group_or_lack_flock() {
    use std::os::unix::fs::PermissionsExt;

    let scene = Scene::new();
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let source = "#include <errno.h>\nint flock(int f, int how) { errno = ENOSYS; return -1; }";
    scene.place.write("no_flock.c", source);
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "no_flock.c", "-o", "no_flock.so"]).current_dir(&scene.place.0);
    assert!(cc.status().unwrap().success());
    for settings in ["", "LD_PRELOAD=./no_flock.so"] {
        scene.fetch(settings);
        assert_eq!(mode(scene.weights_lock()), 0o664);
        let usual = mode(scene.place.path("text.txt"));
        assert_eq!(mode(scene.cached("snapshots", "model.safetensors")), usual);
        assert_eq!(mode(scene.place.path(CACHED).join("refs/main")), usual);
        scene.empty_cache();
    }
}

#[test]
fn redirects_are_followed_and_the_token_goes_to_no_other_host() {
    let scene = Scene::new();
    let store = Hub::serve(scene.place.path("served"));
    store.spoil(|_, reply| reply.headers.clear());
    let weights = scene.weights();
    let elsewhere = store.address.clone();
    let here = scene.hub.address.clone();
    scene.hub.spoil(move |request, reply| {
        let path = &request.path;
        if path.starts_with("/someone") {
            *reply = Reply::new(307, "moved").with("Location", format!("{here}/absolute{path}"));
        } else if path.starts_with("/absolute") {
            *reply = Reply::new(307, "moved").with("Location", format!("/relative{path}"));
        } else if request.is_for_weights() {
            // Neither server has the Xet API that this hash is for.
            *reply = Reply::new(302, "found")
                .with("Location", format!("{elsewhere}{path}"))
                .with("X-Repo-Commit", "1".repeat(40))
                .with("X-Linked-Etag", format!("\"{}\"", mock::etag(&weights)))
                .with("X-Linked-Size", weights.len())
                .with("X-Xet-Hash", "a".repeat(64));
        }
    });
    scene.fetch("");
    assert_eq!(Scene::tokens(&scene.hub), bearer("secret"));
    assert_eq!(Scene::tokens(&store), [None]);
}

#[test]
fn the_token_is_found_and_trimmed_unless_it_is_turned_off() {
    let scene = Scene::new();
    let line = scene.line("", "micro");
    let mut words = line.split_whitespace().peekable();
    let mut command = Command::new(program());
    command.envs(std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('=')));
    command.env("HF_TOKEN", "secret\n").args(words).current_dir(&scene.place.0);
    assert!(command.output().unwrap().status.success());
    assert_eq!(Scene::tokens(&scene.hub), bearer("secret"));

    fs::create_dir(scene.place.path("home")).unwrap();
    scene.place.write("home/token", "stored\n");
    for (settings, tokens) in [
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN=0", bearer("secret")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN=1", vec![None]),
        ("HF_TOKEN=", bearer("stored")),
    ] {
        scene.empty_cache();
        scene.fetch(settings);
        assert_eq!(Scene::tokens(&scene.hub), tokens, "{settings}");
    }
}

#[test]
fn a_refusal_gives_the_hubs_reason_and_asks_only_for_a_missing_token() {
    let scene = Scene::new();
    let reason = "Your request for access awaits review";
    scene.hub.spoil(move |_, reply| *reply = Reply::new(403, "").with("X-Error-Message", reason));
    let said = String::from_utf8(scene.place.halfstep(&scene.line("", "micro")).stderr).unwrap();
    assert!(said.contains(reason) && !said.contains("HF_TOKEN"), "{said}");
    scene.refuses("HF_TOKEN=", &["needs HF_TOKEN"]);
}

#[test]
#[cfg(unix)]
fn the_variables_mean_what_they_do_in_python() {
    let scene = Scene::new();
    scene.refuses("TRANSFORMERS_OFFLINE=1", &["TRANSFORMERS_OFFLINE"]);
    scene.refuses("HF_HUB_OFFLINE=1", &["HF_HUB_OFFLINE"]);
    assert!(scene.hub.requests().is_empty());
    let home = scene.place.path("user");
    let home_variable = format!("HOME={}", home.display());
    scene.fetch(&format!("{home_variable} HF_HOME=~/hf HF_HUB_CACHE= HF_HUB_DOWNLOAD_TIMEOUT=0"));
    assert!(home.join("hf/hub/models--someone--micro/refs/main").is_file());
}

#[test]
fn a_proxy_is_used_unless_no_proxy_names_the_host() {
    let scene = Scene::new();
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let mute = format!("http://{}", mute.local_addr().unwrap());
    let proxy = &scene.hub.address;
    scene.fetch(&format!(
        "HF_ENDPOINT={mute} NO_PROXY= no_proxy= http_proxy={proxy} ALL_PROXY={mute}"
    ));
    scene.empty_cache();
    scene.fetch(&format!("http_proxy={mute}"));
}

#[test]
fn what_the_hub_cannot_give_is_one_clear_message() {
    let scene = Scene::new();
    let [sharded, other] = ["sharded", "other"].map(|name| scene.publish(name));
    fs::rename(sharded.join("model.safetensors"), sharded.join("1.safetensors")).unwrap();
    let index = |last| {
        let text = format!(r#"{{"weight_map": {{"a": "1.safetensors", "b": "{last}"}}}}"#);
        fs::write(sharded.join("model.safetensors.index.json"), text).unwrap();
    };
    index("2.safetensors");
    fs::write(other.join("config.json"), r#"{"model_type": "bert"}"#).unwrap();
    for (model, word) in
        [("absent", "no such model"), ("sharded", "2.safetensors"), ("other", "bert")]
    {
        scene.place.refuses(&scene.line("", model), &[model, word]);
    }
    index("1.safetensors");
    scene.empty_cache();
    scene.place.run(&scene.line("", "sharded"));

    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    scene.refuses(&format!("HF_ENDPOINT=http://{closed}"), &["cannot be reached"]);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let mute = format!("HF_ENDPOINT=http://{}", mute.local_addr().unwrap());
    scene.refuses(&format!("HF_HUB_DOWNLOAD_TIMEOUT=1 {mute}"), &["not answered in 1s"]);
    scene.refuses("HF_ENDPOINT=nowhere", &["HF_ENDPOINT", "nowhere"]);
    scene.place.refuses(&format!("{EVAL} served/absent"), &["no such model folder"]);

    // A name from the hub cannot lead out of the cache.
    scene.hub.spoil(|_, reply| reply.headers.insert(0, ("X-Linked-Etag", "../../out".into())));
    scene.refuses("", &["config.json", "ETag"]);
}
