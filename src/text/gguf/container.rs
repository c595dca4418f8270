//! The GGUF container, version 3: typed keys, a list of tensors, and the tensors' aligned data.

use std::io::{self, Seek, SeekFrom, Write};

/// The first bytes of every GGUF file.
pub const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
/// The data, and each tensor in it, starts at a multiple of this many bytes.
const ALIGNMENT: u64 = 32;

/// A type that a key's value can have.
pub trait Field {
    /// The type's number in the file.
    const TYPE: u32;

    fn append_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty => $code:literal),*) => {$(
        impl Field for $number {
            const TYPE: u32 = $code;

            fn append_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32 => 4, i32 => 5, f32 => 6, u64 => 10);

impl Field for bool {
    const TYPE: u32 = 7;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.push((*self).into());
    }
}

impl Field for &str {
    const TYPE: u32 = 8;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).append_to(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE: u32 = 9;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        T::TYPE.append_to(bytes);
        (self.len() as u64).append_to(bytes);
        self.iter().for_each(|item| item.append_to(bytes));
    }
}

/// The keys of a file, already encoded.
#[derive(Clone, Default)]
pub struct Keys {
    count: u64,
    bytes: Vec<u8>,
}

impl Keys {
    pub fn add<T: Field>(&mut self, name: &str, value: T) {
        self.count += 1;
        name.append_to(&mut self.bytes);
        T::TYPE.append_to(&mut self.bytes);
        value.append_to(&mut self.bytes);
    }
}

/// How a tensor's values are stored. The numbers are the file's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q8_0 = 8,
    BF16 = 30,
}

impl Encoding {
    /// The `general.file_type` of a file whose matrices mostly have this encoding.
    fn file_type(self) -> u32 {
        match self {
            Self::Q8_0 => 7,
            Self::BF16 => 32,
            other => other as u32,
        }
    }
}

/// A tensor's entry in the header.
struct Entry {
    name: String,
    shape: Vec<usize>,
    encoding: Encoding,
    offset: u64,
}

/// Writes a file one tensor at a time. The header comes first in the file, but is written last, since
/// a tensor's values decide its encoding. Its length does not depend on that.
pub struct Writer<W> {
    pub file: W,
    keys: Keys,
    entries: Vec<Entry>,
    /// The place in the file at which the data starts.
    start: u64,
}

impl<W: Write + Seek> Writer<W> {
    /// Leaves room for the header of a file with `tensors`, each of which is a name and a shape.
    pub fn new(
        file: W,
        keys: Keys,
        tensors: impl Iterator<Item = (String, Vec<usize>)>,
    ) -> io::Result<Self> {
        let entry = |(name, shape)| Entry { name, shape, encoding: Encoding::F32, offset: 0 };
        let mut writer = Self { file, keys, entries: tensors.map(entry).collect(), start: 0 };
        writer.start = (writer.header(Encoding::F32).len() as u64).next_multiple_of(ALIGNMENT);
        writer.file.seek(SeekFrom::Start(writer.start))?;
        Ok(writer)
    }

    /// Notes that what is written to `file` from here on is the tensor with this `index`.
    pub fn begin(&mut self, index: usize, encoding: Encoding) -> io::Result<()> {
        self.entries[index].offset = self.align()?;
        self.entries[index].encoding = encoding;
        Ok(())
    }

    /// Pads the data, and returns its length.
    fn align(&mut self) -> io::Result<u64> {
        let length = self.file.stream_position()? - self.start;
        let padded = length.next_multiple_of(ALIGNMENT);
        self.file.write_all(&vec![0; (padded - length) as usize]).map(|()| padded)
    }

    /// Writes the header. `usual` is the encoding of most matrices.
    pub fn finish(mut self, usual: Encoding) -> io::Result<()> {
        self.align()?;
        let header = self.header(usual);
        self.file.rewind()?;
        self.file.write_all(&header)?;
        self.file.flush()
    }

    fn header(&self, usual: Encoding) -> Vec<u8> {
        let mut keys = self.keys.clone();
        keys.add("general.file_type", usual.file_type());
        keys.add("general.quantization_version", 2u32);
        let mut bytes = MAGIC.to_vec();
        VERSION.append_to(&mut bytes);
        (self.entries.len() as u64).append_to(&mut bytes);
        keys.count.append_to(&mut bytes);
        bytes.extend(keys.bytes);
        for Entry { name, shape, encoding, offset } in &self.entries {
            name.as_str().append_to(&mut bytes);
            (shape.len() as u32).append_to(&mut bytes);
            shape.iter().rev().for_each(|&size| (size as u64).append_to(&mut bytes));
            (*encoding as u32).append_to(&mut bytes);
            offset.append_to(&mut bytes);
        }
        bytes
    }
}
