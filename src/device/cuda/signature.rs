//! Reads a kernel's signature from the PTX in its fatbin. The driver takes bare pointers to
//! arguments, so a wrong count or width would otherwise pass unseen.

/// The size in bytes of each parameter of the kernel `name`, if `image` declares it.
pub(super) fn parameter_sizes(image: &[u8], name: &str) -> Option<Vec<usize>> {
    let opening = format!(".entry {name}(");
    let rest = &image[memchr::memmem::find(image, opening.as_bytes())? + opening.len()..];
    let list = std::str::from_utf8(&rest[..memchr::memchr(b')', rest)?]).ok()?;
    list.split(',').filter(|parameter| !parameter.trim().is_empty()).map(size).collect()
}

/// The size of `.param .u32 name`, or of `.param .align 8 .b8 name[24]`.
fn size(parameter: &str) -> Option<usize> {
    let bits: usize = parameter.split_whitespace().find_map(|word| {
        word.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?.parse().ok()
    })?;
    let count = match parameter.split_once('[') {
        Some((_, count)) => count.trim().strip_suffix(']')?.parse().ok()?,
        None => 1,
    };
    Some(bits / 8 * count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_come_from_the_named_entry() {
        let image = b"\xff.entry add_one()\n.entry add(\n.param .u64 .ptr .align 1 a,\n\
                      .param .align 8 .b8 b[24],\n.param .f32 c\n)";
        assert_eq!(parameter_sizes(image, "add"), Some(vec![8, 24, 4]));
        assert_eq!(parameter_sizes(image, "add_one"), Some(vec![]));
        assert_eq!(parameter_sizes(image, "sub"), None);
    }
}
