//! Gathers sharded weights just before ops use them, and frees them afterwards.
//!
//! A module has no hooks that tell which block runs next. So each thread learns the order in which
//! ops ask for weights, as DeepSpeed's ZeRO-3 does. While the ops use one bucket of weights, the ranks
//! gather the bucket that followed it the last time. A wrong guess only costs a wait. All of this
//! depends on that order alone, so ranks that run the same ops make the same collective calls.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::shard::gather_buffer;
use super::{Collective, Work};
use crate::base::hash::hash_of;
use crate::device::obstruct_recording;
use crate::tensor::sharded::Source;
use crate::tensor::weight::{Sharding, Weight};
use crate::tensor::{Context, Role};
use crate::{DType, Phase, Result, Tensor};

thread_local!(static GATHERER: RefCell<Gatherer> = RefCell::default());

/// One value of a sharded parameter.
#[derive(Clone)]
struct WeightShard {
    shard: Tensor,
    sharding: Arc<Sharding>,
    version: u64,
    weight: Weak<Mutex<Weight>>,
}

/// An op's request for the parameter with this id.
type Request = (u64, DType, Phase);

/// The two latest requests. One would not tell the uses of a tied weight apart.
type Place = [Option<Request>; 2];

/// A parameter's id and version, and the dtype in which it was gathered.
type Key = (u64, u64, DType);

/// The weights that some consecutive requests ask for.
#[derive(Default)]
struct Bucket {
    weights: HashMap<Key, Tensor>,
    /// The collective that is filling them.
    work: Option<Work>,
    /// The place after the last of those requests.
    end: Place,
}

#[derive(Default)]
struct Gatherer {
    place: Place,
    /// The request that came next when the thread was last at each place.
    next_request: HashMap<Place, (Request, Weak<Mutex<Weight>>)>,
    in_use: Bucket,
    prefetched: Bucket,
}

/// Returns the value of `weight`, which is the content of `cell`, as a sharded tensor of `dtype`.
/// Returns `None` if the weight is not sharded.
pub fn sharded_value(cell: &Arc<Mutex<Weight>>, weight: &Weight, dtype: DType) -> Option<Tensor> {
    let value = WeightShard::of(cell, weight)?;
    let layout = value.sharding.layout.clone();
    let role = value.role(dtype);
    Some(weight.tensor.absent(layout, dtype, Arc::new(value)).with_role(role))
}

/// Frees the weights that this thread has gathered. Each backward pass ends with this, since an update
/// usually follows it.
pub fn free_gathered() -> Result<()> {
    GATHERER.with_borrow_mut(|gatherer| {
        // Nothing is prefetched across this point, because no request follows the last one.
        gatherer.place = Place::default();
        gatherer.in_use = Bucket::default();
        std::mem::take(&mut gatherer.prefetched).arrived().map(drop)
    })
}

impl WeightShard {
    fn of(cell: &Arc<Mutex<Weight>>, weight: &Weight) -> Option<Self> {
        Some(Self {
            sharding: weight.sharding.clone()?,
            shard: weight.tensor.detach(),
            version: weight.version,
            weight: Arc::downgrade(cell),
        })
    }

    fn key(&self, dtype: DType) -> Key {
        (self.shard.owner().expect("a weight"), self.version, dtype)
    }

    /// The role of these values in `dtype`, as [`Tensor::cast`] gives it.
    fn role(&self, dtype: DType) -> Role {
        let own = self.shard.role().filter(|_| dtype == self.shard.dtype());
        own.unwrap_or(Role::Weight(self.key(dtype).0))
    }
}

impl Source for WeightShard {
    fn make(&self, dtype: DType) -> Result<Tensor> {
        obstruct_recording("its weights are sharded");
        let phase = Context::read(|context| context.phase);
        Context::internal().enter(|| GATHERER.with_borrow_mut(|x| x.fetch(self, dtype, phase)))
    }

    fn shard(&self, len: usize) -> Option<&Tensor> {
        (len == self.sharding.layout.len()).then_some(&self.shard)
    }
}

impl Bucket {
    fn arrived(mut self) -> Result<Self> {
        self.work.take().map(Work::wait).transpose().map(|_| self)
    }
}

impl Gatherer {
    /// Returns all of `value` in `dtype`.
    fn fetch(&mut self, value: &WeightShard, dtype: DType, phase: Phase) -> Result<Tensor> {
        let key = value.key(dtype);
        let request = (key.0, dtype, phase);
        if self.place[1] != Some(request) {
            self.next_request.insert(self.place, (request, value.weight.clone()));
            self.place = [self.place[1], Some(request)];
        }
        if !self.in_use.weights.contains_key(&key) {
            self.in_use = Bucket::default();
            self.in_use = std::mem::take(&mut self.prefetched).arrived()?;
            if !self.in_use.weights.contains_key(&key) {
                self.in_use = Bucket::default();
                self.next_request.retain(|_, (_, weight)| weight.strong_count() > 0);
                self.in_use = self.start(Some((value.clone(), dtype)), self.place)?.arrived()?;
            }
            self.prefetched = self.start(None, self.in_use.end)?;
        }
        Ok(self.in_use.weights[&key].clone())
    }

    /// Starts to gather a bucket: the `first` weight, and then those that are expected from `place` on.
    fn start(&self, mut first: Option<(WeightShard, DType)>, mut place: Place) -> Result<Bucket> {
        let mut seen = HashSet::new();
        let mut expected = || {
            let (request, cell) = self.next_request.get(&place).filter(|_| seen.insert(place))?;
            let cell = cell.upgrade()?;
            place = [place[1], Some(*request)];
            Some((WeightShard::of(&cell, &cell.lock())?, request.1))
        };
        let mut weights = HashMap::new();
        let mut buffers = Vec::new();
        let mut names = Vec::new();
        let mut len = 0;
        while let Some((value, dtype)) = first.take().or_else(&mut expected) {
            let key = value.key(dtype);
            if let Some(present) = self.in_use.weights.get(&key).or(weights.get(&key)).cloned() {
                weights.insert(key, present);
                continue;
            }
            let Sharding { layout, number, bucket_len } = &*value.sharding;
            let buffer = gather_buffer(&value.shard, dtype)?.with_role(value.role(dtype));
            weights.insert(key, buffer.clone());
            buffers.push(buffer);
            names.push((*number, layout.len(), value.version, dtype));
            len += layout.len();
            if len >= *bucket_len {
                break;
            }
        }
        let start = || Collective::GatherWeights.start_all(buffers, hash_of(&names));
        Ok(Bucket { weights, work: (!names.is_empty()).then(start).transpose()?, end: place })
    }
}
