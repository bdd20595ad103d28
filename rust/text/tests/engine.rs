//! What the engine leaves to its caller. Its ids are compared with real tokenizers in tests/text.

use padwise_text::{Encoded, Engine, Options, Row};
use serde_json::{Value, json};

fn engine() -> Engine {
    let added = |id: u32, content: &str, single_word: bool| {
        json!({
            "id": id, "content": content, "single_word": single_word,
            "lstrip": false, "rstrip": false, "normalized": false, "special": true,
        })
    };
    let file = json!({
        "added_tokens": [added(5, "<end>", false), added(6, "<word>", true)],
        "normalizer": null,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        "post_processor": null,
        "model": {
            "type": "BPE",
            "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4},
            "merges": [["a", "b"], ["Ġ", "ab"]],
        },
    });
    Engine::load(&file.to_string()).expect("the tokenizer loads")
}

fn encode(engine: &Engine, rows: &[Row], truncation: Value) -> Encoded<u16> {
    let options: Options = serde_json::from_value(json!({
        "add_special_tokens": true,
        "split_special_tokens": false,
        "truncation": truncation,
        "end_of_text": "<end>",
    }))
    .expect("the options parse");
    engine
        .encode(rows, &options, &mut |_| None)
        .expect("the rows fit")
}

#[test]
fn rows_in_doubt_are_named_and_left_empty() {
    let rows = ["ab ab", "<word>", "", "a<word>", "b<end>"].map(Row::Text);
    let encoded = encode(&engine(), &rows, Value::Null);
    assert_eq!(encoded.doubtful, [1, 3]);
    assert_eq!(encoded.ids, [3, 4, 1, 5]);
    assert_eq!(encoded.offsets, [0, 2, 2, 2, 2, 4]);
}

#[test]
fn a_character_is_unchecked_until_it_has_a_verdict() {
    let (engine, rows) = (engine(), ["a a", "b"].map(Row::Text));
    let unchecked = encode(&engine, &rows, Value::Null).unchecked;
    assert_eq!(String::from_iter(unchecked), " ab");
    engine.record("a ", "b");
    let encoded = encode(&engine, &rows, Value::Null);
    assert_eq!((encoded.unchecked.len(), encoded.doubtful), (0, vec![1]));
}

#[test]
fn a_completion_starts_where_the_ids_part_from_the_prompt() {
    let encoded = encode(&engine(), &[Row::Completion("ab a", "b")], Value::Null);
    assert_eq!((encoded.ids, encoded.marks), (vec![3, 4, 5], vec![0, 1, 1]));
}

#[test]
fn a_mask_is_cut_with_its_ids() {
    let left = json!({"max_length": 3, "direction": "left", "strategy": "longest_first"});
    let encoded = encode(&engine(), &[Row::Chat("a<end>ab<end>", &[(6, 13)])], left);
    assert_eq!((encoded.ids, encoded.marks), (vec![5, 3, 5], vec![0, 1, 1]));
}

#[test]
fn what_is_no_tokenizer_is_an_error() {
    for json in ["", "[]", r#"{"model": {"type": "BPE"}}"#] {
        assert!(Engine::load(json).is_err());
    }
}
