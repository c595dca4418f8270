//! Two environment variables that help to find a faulty kernel, and to avoid it.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use crate::{Error, Result};

const LOG_VARIABLE: &str = "HALFSTEP_LAUNCH_LOG";
const REFUSED_VARIABLE: &str = "HALFSTEP_REFUSED_KERNELS";

static LOG: LazyLock<Option<std::io::Result<File>>> = LazyLock::new(|| {
    let path = std::env::var_os(LOG_VARIABLE).filter(|path| !path.is_empty())?;
    Some(File::options().create(true).append(true).open(path))
});

static REFUSED: LazyLock<String> =
    LazyLock::new(|| std::env::var(REFUSED_VARIABLE).unwrap_or_default());

/// Fails if the kernel `name` is refused, and otherwise logs it. The line is written before the
/// launch and is not buffered, so it outlasts a crash or a hang.
pub(super) fn admit(name: &str) -> Result<()> {
    if REFUSED.split(',').any(|refused| refused.trim() == name) {
        return Err(Error::Setting(format!("the kernel {name} is in {REFUSED_VARIABLE}")));
    }
    let written = match LOG.as_ref().map(Result::as_ref) {
        None => return Ok(()),
        Some(Ok(mut file)) => file.write_all(format!("{name}\n").as_bytes()),
        Some(Err(why)) => Err(why.kind().into()),
    };
    written.map_err(|why| Error::Setting(format!("cannot write to {LOG_VARIABLE}: {why}")))
}
