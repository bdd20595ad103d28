//! Records which characters the engine is known to treat as the tokenizer does.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

const UNCHECKED: u8 = 0;
const TRUSTED: u8 = 1;
const DOUBTED: u8 = 2;

/// How many bytes are tested at once for being plain, which means printable ASCII or a newline.
const BLOCK: usize = 64;

pub(crate) struct Characters {
    /// The verdict on each character, indexed by code point.
    verdicts: Box<[AtomicU8]>,
    /// Whether all plain characters are trusted, so that a block of them needs no lookups.
    trusts_plain: AtomicBool,
}

impl Characters {
    pub fn new() -> Self {
        let code_points = 0..=u32::from(char::MAX);
        Self {
            verdicts: code_points.map(|_| AtomicU8::new(UNCHECKED)).collect(),
            trusts_plain: AtomicBool::new(false),
        }
    }

    pub fn record(&self, trusted: &str, doubted: &str) {
        for (characters, verdict) in [(trusted, TRUSTED), (doubted, DOUBTED)] {
            for character in characters.chars() {
                self.verdicts[character as usize].store(verdict, Relaxed);
            }
        }
        let mut plain = (0..=u8::MAX).filter(|&byte| is_plain(byte));
        let trusts_plain = plain.all(|byte| self.verdict(byte.into()) == TRUSTED);
        self.trusts_plain.store(trusts_plain, Relaxed);
    }

    /// Returns whether `text` is free of doubted characters, and adds the characters without a
    /// verdict to `unchecked`.
    pub fn admit(&self, mut text: &str, unchecked: &mut BTreeSet<char>) -> bool {
        let trusts_plain = self.trusts_plain.load(Relaxed);
        while !text.is_empty() {
            let block;
            (block, text) = text.split_at(text.ceil_char_boundary(BLOCK));
            // `fold` has no early exit, so it is vectorized.
            if trusts_plain && block.bytes().fold(true, |all, byte| all & is_plain(byte)) {
                continue;
            }
            for character in block.chars() {
                match self.verdict(character) {
                    TRUSTED => {}
                    UNCHECKED => _ = unchecked.insert(character),
                    _ => return false,
                }
            }
        }
        true
    }

    fn verdict(&self, character: char) -> u8 {
        self.verdicts[character as usize].load(Relaxed)
    }
}

fn is_plain(byte: u8) -> bool {
    matches!(byte, b' '..=b'~' | b'\n')
}
