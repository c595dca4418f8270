//! How the ranks of a run fail together, and what its summary tells of each.

use anyhow::{Result, bail};
use halfstep::{Error, ranks};
use serde_json::{Value, json};

use super::{Setup, Totals};

/// Gives all ranks the error of the first one that has any, so that they stop together and it is told once.
pub fn together<T>(own: Result<T>) -> Result<T> {
    let words = own.as_ref().err().map(|error| format!("{error:#}"));
    let all = match ranks::gather(&words) {
        Ok(all) => all,
        Err(error) => return own.and(Err(error.into())),
    };
    let Some((rank, Some(first))) = all.iter().enumerate().find(|(_, x)| x.is_some()) else {
        return own;
    };
    match all.iter().all(|other| *other == all[rank]) {
        _ if all.len() == 1 => own,
        true => Err(Error::Ranks(first.clone()).into()),
        false => Err(Error::Ranks(format!("on rank {rank}: {first}")).into()),
    }
}

/// A record for each rank. It fails if their weights have drifted apart, as faulty hardware would make them.
pub fn summary(Setup { model, optimizer, .. }: &Setup, totals: &Totals) -> Result<Vec<Value>> {
    let mut checksum = 0;
    for parameter in model.parameters().iter().filter(|x| !x.is_frozen()) {
        let values = parameter.value().to_vec::<f32>()?;
        checksum = crc32c::crc32c_append(checksum, bytemuck::cast_slice(&values));
    }
    let all = ranks::gather(&json!({
        "host": sysinfo::System::host_name(),
        "device": model.device().to_string(),
        "threads": halfstep::threads(),
        "peak_bytes": totals.peak_bytes,
        "optimizer_bytes": optimizer.state_bytes(),
        "weights_crc32c": checksum,
    }))?;
    let differs = |rank: &Value| rank["weights_crc32c"] != all[0]["weights_crc32c"];
    if let Some(rank) = all.iter().position(differs) {
        bail!(Error::Ranks(format!("the weights of ranks 0 and {rank} have drifted apart")));
    }
    Ok(all)
}
