//! A stand-in for the hub on the loopback, whose answers a test can spoil.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The names are in lower case.
    pub headers: HashMap<String, String>,
}

impl Request {
    pub fn is_for_weights(&self) -> bool {
        self.path.ends_with(".safetensors")
    }

    pub fn downloads_weights(&self) -> bool {
        self.method == "GET" && self.is_for_weights()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Only this many bytes of the body are sent.
    pub sent: usize,
    /// Whether the connection stays open and silent afterwards.
    pub stalls: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: Vec::new(), sent: body.len(), body, stalls: false }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

type Fault = Box<dyn FnMut(&Request, &mut Reply) + Send>;

struct State {
    commit: String,
    fault: Fault,
    requests: Vec<Request>,
}

/// Serves each folder in `root` as a model of the owner `someone`.
pub struct Hub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serve(root: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = State { commit: "1".repeat(40), fault: Box::new(|_, _| ()), requests: vec![] };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut silent = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let Some(mut request) = read(&stream) else { continue };
                // A client that takes this for its proxy may ask for a tunnel first.
                if request.method == "CONNECT" {
                    _ = stream.write_all(b"HTTP/1.1 200 X\r\n\r\n");
                    request = read(&stream).unwrap();
                }
                let mut state = shared.lock();
                let mut reply = answer(&root, &state.commit, &request);
                (state.fault)(&request, &mut reply);
                send(&mut stream, &request, &reply);
                state.requests.push(request);
                if reply.stalls {
                    silent.push(stream);
                }
            }
        });
        Self { address, state }
    }

    /// From now on, `fault` may change each reply before it is sent.
    pub fn spoil(&self, fault: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        self.state.lock().fault = Box::new(fault);
    }

    pub fn move_main(&self, commit: &str) {
        self.state.lock().commit = commit.into();
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().requests)
    }
}

fn read(stream: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let mut lines = lines.take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let headers = lines.filter_map(|line| {
        let (name, value) = line.split_once(": ")?;
        Some((name.to_lowercase(), value.into()))
    });
    Some(Request { method: words.next()?, path: words.next()?, headers: headers.collect() })
}

/// What the hub says to `.../MODEL/resolve/REVISION/FILE`.
fn answer(root: &Path, commit: &str, request: &Request) -> Reply {
    let parts: Vec<_> = request.path.rsplit('/').collect();
    let folder = root.join(parts[3]);
    let reply = match std::fs::read(folder.join(parts[0])) {
        Err(_) if !folder.exists() => {
            return Reply::new(401, "").with("X-Error-Code", "RepoNotFound");
        }
        Err(_) => Reply::new(404, "").with("X-Error-Code", "EntryNotFound"),
        Ok(body) => {
            let range = request.header("range").map(|range| &range["bytes=".len()..]);
            let reply = match range.map(|range| range.trim_end_matches('-').parse().unwrap()) {
                None => Reply::new(200, &body[..]),
                Some(start) => Reply::new(206, &body[start..]).with(
                    "Content-Range",
                    format!("bytes {start}-{}/{}", body.len() - 1, body.len()),
                ),
            };
            reply.with("ETag", format!("W/\"{}\"", etag(&body)))
        }
    };
    reply.with("X-Repo-Commit", commit)
}

pub fn etag(contents: &[u8]) -> String {
    format!("{:08x}", crc32c::crc32c(contents))
}

fn send(stream: &mut TcpStream, request: &Request, reply: &Reply) {
    let mut head = format!("HTTP/1.1 {} X\r\nConnection: close\r\n", reply.status);
    for (name, value) in &reply.headers {
        head += &format!("{name}: {value}\r\n");
    }
    head += &format!("Content-Length: {}\r\n\r\n", reply.body.len());
    let sent = if request.method == "GET" { reply.sent } else { 0 };
    _ = stream.write_all(&[head.as_bytes(), &reply.body[..sent]].concat());
}
