//! The hub's two requests: HEAD for a file's commit, ETag and size, and GET for its bytes.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderMap, Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::{is_file_name, settings};
use crate::base::words::plural;
use crate::text::{Event, OnEvent};

/// A request is given up after this many attempts in a row that brought nothing new.
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub's rate limit counts requests over five minutes, so a wait longer than this has another
/// cause, and is an error.
const MAX_PAUSE_SECONDS: u64 = 600;
const MAX_REDIRECTS: usize = 10;
/// Progress is reported for files of at least this many bytes.
const LARGE_FILE: u64 = 1 << 20;

/// The client that downloads the files of one model.
pub struct Client<'a> {
    on_event: OnEvent<'a>,
    agent: Agent,
    /// The model's address, such as `https://huggingface.co/OWNER/NAME`.
    model: Uri,
    token: Option<String>,
}

pub enum Lookup {
    Found {
        commit: String,
        etag: String,
        size: u64,
    },
    /// There is no such file. That is certain if the hub itself said so, and not some server on the
    /// way.
    Absent {
        is_certain: bool,
    },
}

/// Why one attempt failed.
enum Failure {
    Permanent(Error),
    /// Another attempt may succeed. The number is the seconds that the server asked to wait, if it
    /// did.
    Transient(Error, Option<u64>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl<'a> Client<'a> {
    pub fn new(id: &str, on_event: OnEvent<'a>) -> Result<Self> {
        let endpoint = settings::endpoint();
        let model = format!("{endpoint}/{id}").parse::<Uri>().ok();
        let model = model
            .filter(|model| matches!(model.scheme_str(), Some("http" | "https")))
            .with_context(|| format!("HF_ENDPOINT is {endpoint:?}, which is no web address"))?;
        #[allow(deprecated, reason = "aws-lc adds post-quantum key exchange, and is slow to build")]
        let ciphers = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(ciphers);
        let timeout = Some(settings::timeout());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("halfstep/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        Ok(Self { on_event, agent: config.build().new_agent(), model, token: settings::token() })
    }

    pub fn look_up(&self, revision: &str, name: &str) -> Result<Lookup> {
        let mut failures = 0;
        loop {
            match self.head(revision, name) {
                Ok(lookup) => return Ok(lookup),
                Err(failure) => self.pause(failure, &mut failures)?,
            }
        }
    }

    /// Adds to `file` until it holds all `size` bytes of the file `name`. It must not be open for
    /// appending, since Windows cannot shorten such a file.
    pub fn download(&self, commit: &str, name: &str, size: u64, file: &mut File) -> Result<()> {
        if size >= LARGE_FILE {
            report!(self.on_event, Notice, "Downloading {name}, {}", bytesize::ByteSize(size));
        }
        let mut failures = 0;
        let mut furthest = file.metadata()?.len();
        while let Err(failure) = self.get(commit, name, size, file) {
            let length = file.metadata()?.len();
            if length > furthest {
                furthest = length;
                failures = 0;
            }
            self.pause(failure, &mut failures)
                .with_context(|| format!("the download of {name} was interrupted"))?;
        }
        // After a crash, the cache must not have a blob whose bytes never reached the disk.
        file.sync_all().with_context(|| format!("cannot write {name} to the cache"))
    }

    fn head(&self, revision: &str, name: &str) -> Result<Lookup, Failure> {
        let (response, headers) = self.follow(Method::HEAD, revision, name, 0)?;
        let code = header(&headers, "x-error-code");
        let commit = header(&headers, "x-repo-commit");
        if response.status() == 404 && code.is_none_or(|code| code == "EntryNotFound") {
            return Ok(Lookup::Absent { is_certain: code.or(commit).is_some() });
        }
        if !response.status().is_success() && !response.status().is_redirection() {
            return Err(self.refusal(&response));
        }
        let own = response.headers();
        let etag = header(&headers, "x-linked-etag").or(header(own, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = header(&headers, "x-linked-size").or(header(own, "content-length"));
        let lacks = |what| format!("the hub's answer for {name} has no valid {what}");
        Ok(Lookup::Found {
            commit: commit.filter(|x| is_file_name(x)).with_context(|| lacks("commit"))?.into(),
            etag: etag.filter(|x| is_file_name(x)).with_context(|| lacks("ETag"))?.into(),
            size: size.and_then(|size| size.parse().ok()).with_context(|| lacks("size"))?,
        })
    }

    /// Makes one attempt to download the bytes that `file` still lacks.
    fn get(&self, commit: &str, name: &str, size: u64, file: &mut File) -> Result<(), Failure> {
        const CANNOT_WRITE: &str = "cannot write to the hub's cache";
        let held = file.metadata().context(CANNOT_WRITE)?.len();
        if held == size {
            return Ok(());
        }
        let asked = if held < size { held } else { 0 };
        let (response, _) = self.follow(Method::GET, commit, name, asked)?;
        let range = header(response.headers(), "content-range").unwrap_or_default();
        let start = match response.status().as_u16() {
            206 if range.starts_with(&format!("bytes {asked}-")) => asked,
            // A server may ignore the range, and send the whole file.
            200 => 0,
            _ => return Err(self.refusal(&response)),
        };
        file.set_len(start).context(CANNOT_WRITE)?;
        file.seek(SeekFrom::Start(start)).context(CANNOT_WRITE)?;

        // A body of another length is something else, such as a proxy's page, and is not kept.
        let wanted = size - start;
        let other = |length| {
            anyhow!("the server sent {} in place of {wanted}", plural(length as usize, "byte"))
        };
        if let Some(length) = response.body().content_length().filter(|&length| length != wanted) {
            return Err(Failure::Transient(other(length), None));
        }
        let mut body = response.into_body().into_reader().take(wanted + 1);
        let mut buffer = vec![0; 1 << 16];
        let mut received = 0;
        while let count @ 1.. =
            body.read(&mut buffer).map_err(|why| Failure::Transient(why.into(), None))?
        {
            file.write_all(&buffer[..count]).context(CANNOT_WRITE)?;
            received += count as u64;
            if size >= LARGE_FILE {
                (self.on_event)(Event::Download { received: start + received, total: size });
            }
        }
        if received != wanted {
            file.set_len(start).context(CANNOT_WRITE)?;
            return Err(Failure::Transient(other(received), None));
        }
        Ok(())
    }

    /// Requests a file from byte `start` on, and follows redirects. It returns the last response,
    /// and the first value of each header among all the responses, because the hub describes a
    /// large file in its redirect to the server that stores the file.
    fn follow(
        &self,
        method: Method,
        revision: &str,
        name: &str,
        start: u64,
    ) -> Result<(Response<Body>, HeaderMap), Failure> {
        let name_in_address = Vec::from_iter(name.split('/').map(escaped)).join("/");
        let mut address = format!("{}/resolve/{}/{name_in_address}", self.model, escaped(revision));
        let mut headers = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let uri = address.parse().with_context(|| format!("{address:?} is no web address"))?;
            let response = self.send(&method, &uri, start)?;
            for (key, value) in response.headers() {
                headers.entry(key).or_insert_with(|| value.clone());
            }
            let description = ["x-repo-commit", "x-linked-etag", "x-linked-size"];
            let is_described = description.iter().all(|&key| headers.contains_key(key));
            if !response.status().is_redirection() || (method == Method::HEAD && is_described) {
                return Ok((response, headers));
            }
            let location = header(response.headers(), "location");
            address = join(&uri, location.context("the hub's redirect has no address")?);
        }
        Err(anyhow!("the hub redirects {name} in a circle").into())
    }

    fn send(&self, method: &Method, uri: &Uri, start: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(uri);
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        if let Some(token) = self.token.as_ref().filter(|_| origin(uri) == origin(&self.model)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).context("the token has characters that cannot be sent")?;
        let request = self.agent.configure_request(request).proxy(proxy(uri)?).build();
        self.agent.run(request).map_err(|error| match error {
            ureq::Error::Timeout(_) => {
                Failure::Permanent(anyhow!("the hub has not answered in {:?}", settings::timeout()))
            }
            error => Failure::Transient(anyhow!("the hub cannot be reached ({error})"), None),
        })
    }

    /// Turns a response that carries no file into a failure.
    fn refusal(&self, response: &Response<Body>) -> Failure {
        let status = response.status();
        let headers = response.headers();
        let meaning = match (status.as_u16(), &self.token) {
            _ if header(headers, "x-error-code") == Some("RevisionNotFound") => {
                "the model has no such branch, tag or commit".into()
            }
            (401 | 403 | 404, None) => {
                "there is no such model, or it is private or gated and needs HF_TOKEN".into()
            }
            (401 | 404, Some(_)) => "there is no such model, or the token does not open it".into(),
            _ => format!("the hub answered {status}"),
        };
        let error = match header(headers, "x-error-message") {
            Some(message) => anyhow!("{meaning}: {message}"),
            None => anyhow!(meaning),
        };
        match status.as_u16() {
            408 | 429 | 500.. => Failure::Transient(error, asked_pause(headers)),
            _ => Failure::Permanent(error),
        }
    }

    /// Waits before the next attempt, or returns the error if no attempt should follow.
    fn pause(&self, failure: Failure, failures: &mut u32) -> Result<()> {
        *failures += 1;
        let (error, asked) = match failure {
            Failure::Transient(error, asked) if *failures < ATTEMPTS => (error, asked),
            Failure::Transient(error, _) | Failure::Permanent(error) => bail!(error),
        };
        if let Some(seconds) = asked {
            ensure!(seconds <= MAX_PAUSE_SECONDS, "{error}, and asks for a wait of {seconds} s");
            report!(self.on_event, Notice, "Waiting {seconds} s to try again, as asked: {error}");
        }
        std::thread::sleep(asked.map_or(FIRST_PAUSE * (1 << (*failures - 1)), Duration::from_secs));
        Ok(())
    }
}

/// Percent-encodes one segment of an address's path.
fn escaped(segment: &str) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(segment, ESCAPED).to_string()
}

/// Reads `Retry-After: 3`, or the time to the next window in `RateLimit: "api";r=0;t=3`.
fn asked_pause(headers: &HeaderMap) -> Option<u64> {
    let window = || {
        let mut fields = header(headers, "ratelimit")?.split([';', ',']);
        fields.find_map(|field| field.trim().strip_prefix("t=")?.parse().ok())
    };
    let seconds = header(headers, "retry-after").and_then(|seconds| seconds.parse().ok());
    seconds.or_else(window)
}

fn header<'a>(headers: &'a HeaderMap, key: &str) -> Option<&'a str> {
    std::str::from_utf8(headers.get(key)?.as_bytes()).ok()
}

/// Returns the scheme, host and port of an address. The token is sent only if they are the hub's.
fn origin(uri: &Uri) -> (Option<&str>, Option<String>, u16) {
    let usual_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    (uri.scheme_str(), uri.host().map(str::to_lowercase), uri.port_u16().unwrap_or(usual_port))
}

/// Resolves the `location` of a redirect against the address `base` that gave it.
fn join(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let server = base.authority().map_or("", |authority| authority.as_str());
    if location.starts_with("http://") || location.starts_with("https://") {
        location.into()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{server}{location}")
    } else {
        let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
        format!("{scheme}://{server}{folder}/{location}")
    }
}

/// Chooses the proxy for an address. As in Python and curl, the variable for the address's scheme
/// takes precedence over `ALL_PROXY`.
fn proxy(uri: &Uri) -> Result<Option<Proxy>> {
    let variables = match uri.scheme_str() {
        Some("https") => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
    };
    if Proxy::try_from_env().is_some_and(|proxy| proxy.is_no_proxy(uri)) {
        return Ok(None);
    }
    let proxy = settings::first(&variables).map(|address| Proxy::new(&address)).transpose();
    proxy.with_context(|| format!("{} or ALL_PROXY names no valid proxy", variables[1]))
}
