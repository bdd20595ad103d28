//! Cuts a block of a file into lines, as the buffers of an Arrow array.

use memchr::memchr2;

/// The lines end to end, and the offset of each one's start followed by that of the last one's end.
#[derive(Debug, PartialEq)]
pub struct Lines {
    pub bytes: Vec<u8>,
    pub offsets: Vec<i32>,
}

/// Cuts `block` at each LF, CR or CRLF. With `keep_breaks`, a line that had a break ends in LF.
///
/// Returns `None` if the block is too large for 32-bit offsets.
pub fn split_lines(block: &[u8], keep_breaks: bool) -> Option<Lines> {
    let (mut bytes, mut offsets) = (Vec::with_capacity(block.len()), vec![0]);
    let mut rest = block;
    while !rest.is_empty() {
        let (line, after) = rest.split_at(memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()));
        bytes.extend_from_slice(line);
        if keep_breaks && !after.is_empty() {
            bytes.push(b'\n');
        }
        offsets.push(bytes.len().try_into().ok()?);
        rest = match after {
            [b'\r', b'\n', later @ ..] | [_, later @ ..] => later,
            [] => after,
        };
    }
    Some(Lines { bytes, offsets })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_break_ends_a_line() {
        let lines = |bytes: &[u8], offsets: &[i32]| {
            let (bytes, offsets) = (bytes.to_vec(), offsets.to_vec());
            Some(Lines { bytes, offsets })
        };
        let block = b"a\r\n\nb\rc";
        assert_eq!(split_lines(block, false), lines(b"abc", &[0, 1, 1, 2, 3]));
        assert_eq!(
            split_lines(block, true),
            lines(b"a\n\nb\nc", &[0, 2, 3, 5, 6])
        );
        assert_eq!(split_lines(b"\n\r", false), lines(b"", &[0, 0, 0]));
        assert_eq!(split_lines(b"", true), lines(b"", &[0]));
    }
}
