//! `--from HUB_ID`, against a stand-in for the hub.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

#[derive(Default)]
struct Hub {
    /// What it does to the weights' download: nothing, "cut", "stall", "slow" or "error".
    fault: &'static str,
    requests: usize,
    is_authorised: bool,
}

/// Serves the folders in `served/` as the models of the owner `someone`. Gives the environment for it.
fn serve(place: &Place) -> (String, Arc<Mutex<Hub>>) {
    let (listener, root) = (TcpListener::bind("127.0.0.1:0").unwrap(), place.path("served"));
    let (address, hub) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(Hub::default())));
    let shared = hub.clone();
    std::thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|x| !x.is_empty())
                .collect();
            let (mut hub, words) = (shared.lock(), head[0].split([' ', '/']).collect::<Vec<_>>());
            hub.requests += 1;
            hub.is_authorised = head.iter().any(|line| line.ends_with("Bearer secret"));
            let (is_get, model, file) = (words[0] == "GET", words[3], words[6]);
            let fault = if is_get && file.ends_with(".safetensors") { hub.fault } else { "" };
            let (status, body) = match std::fs::read(root.join(model).join(file)) {
                _ if fault == "error" => (403, b"expired".to_vec()),
                Ok(body) => (200, body),
                Err(_) => (if root.join(model).exists() { 404 } else { 401 }, Vec::new()),
            };
            if fault == "slow" {
                std::thread::sleep(std::time::Duration::from_secs(12));
            }
            let (commit, len) = ("1".repeat(40), body.len());
            _ = write!(
                stream,
                "HTTP/1.1 {status} X\r\nETag: \"{file}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n"
            );
            _ = stream.write_all(
                &body[..if !is_get {
                    0
                } else if fault == "cut" || fault == "stall" {
                    len / 2
                } else {
                    len
                }],
            );
            if fault == "stall" {
                silent.push(stream);
            }
        }
    });
    let cache = place.path("cache");
    (
        format!(
            "HF_HUB_OFFLINE=0 NO_PROXY=127.0.0.1 HF_TOKEN=secret HF_ENDPOINT=http://{address} HF_HUB_CACHE={}",
            cache.display()
        ),
        hub,
    )
}

fn publish(place: &Place, name: &str) -> PathBuf {
    let folder = place.path("served").join(name);
    std::fs::create_dir_all(place.path("served")).unwrap();
    std::fs::rename(place.train("").0.join("model"), &folder).unwrap();
    folder
}

#[test]
fn a_download_that_fails_is_tried_again_and_a_cached_model_needs_no_network() {
    let place = Place::new();
    publish(&place, "micro");
    let (environment, hub) = serve(&place);
    let eval = "eval --device cpu --data text.txt --from";
    let line = format!("{environment} {eval} someone/micro");
    for fault in ["cut", "stall", "error"] {
        hub.lock().fault = fault;
        place.refuses(
            &format!("HF_HUB_DOWNLOAD_TIMEOUT=3 {line}"),
            &["someone/micro", "model.safetensors", "interrupted"],
        );
    }
    hub.lock().fault = "";
    let local = place.run(&format!("{eval} served/micro")).1.stdout;
    assert!(place.run(&line).1.stdout == local && hub.lock().is_authorised);
    let requests = hub.lock().requests;
    assert!(place.run(&line).1.stdout == local && hub.lock().requests == requests);
}

#[test]
fn a_process_waits_for_anothers_long_download() {
    let place = Place::new();
    publish(&place, "micro");
    let (environment, hub) = serve(&place);
    hub.lock().fault = "slow";
    let line = format!("{environment} eval --device cpu --data text.txt --from someone/micro");
    let [first, second] = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| place.run(&line).1.stdout)).map(|x| x.join().unwrap())
    });
    assert_eq!(first, second);
}

#[test]
fn what_the_hub_cannot_give_is_one_clear_message() {
    let place = Place::new();
    let [pickled, sharded, other] =
        ["pickled", "sharded", "other"].map(|name| publish(&place, name));
    std::fs::rename(pickled.join("model.safetensors"), pickled.join("pytorch_model.bin")).unwrap();
    std::fs::rename(sharded.join("model.safetensors"), sharded.join("1.safetensors")).unwrap();
    let index = |last| {
        std::fs::write(
            sharded.join("model.safetensors.index.json"),
            format!(r#"{{"weight_map": {{"a": "1.safetensors", "b": "{last}"}}}}"#),
        )
    };
    index("2.safetensors").unwrap();
    std::fs::write(other.join("config.json"), r#"{"model_type": "bert"}"#).unwrap();
    let (environment, _) = serve(&place);
    let eval = "eval --device cpu --data text.txt --from";
    for (model, word) in [
        ("absent", "no such model"),
        ("pickled", "pickle"),
        ("sharded", "2.safetensors"),
        ("other", "bert"),
    ] {
        place.refuses(&format!("{environment} {eval} someone/{model}"), &[model, word]);
    }
    index("1.safetensors").unwrap();
    std::fs::remove_dir_all(place.path("cache")).unwrap();
    place.run(&format!("{environment} {eval} someone/sharded"));

    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    place.refuses(
        &format!("{environment} HF_ENDPOINT=http://{closed} {eval} someone/new"),
        &["cannot be reached"],
    );
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    place.refuses(
        &format!(
            "{environment} HF_HUB_DOWNLOAD_TIMEOUT=1 HF_ENDPOINT=http://{} {eval} someone/new",
            mute.local_addr().unwrap()
        ),
        &["not answered in 1s"],
    );
    place.refuses(&format!("{eval} someone/new"), &["HF_HUB_OFFLINE"]);
    place.refuses(&format!("{eval} served/absent"), &["no such model folder"]);
}
