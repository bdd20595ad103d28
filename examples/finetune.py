"""Fine-tunes a causal language model on packed documents, with a stock `Trainer`.

    python examples/finetune.py OUTPUT_FOLDER

The text is the standard library's docstrings. By default the model is a small GPT-2 with random
weights, which trains in seconds on a CPU. `--model NAME` starts from a pretrained one.
"""

import argparse
from collections.abc import Sequence

import transformers

import padwise
from corpus import docstrings

TOKENIZER = "openai-community/gpt2"


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the loss on held-out documents, before and after."""
    parser = argparse.ArgumentParser(description="Fine-tune a causal model on packed documents.")
    parser.add_argument("output", help="the folder for the trained model")
    parser.add_argument("--model", help="a pretrained model that keeps packed documents apart")
    parser.add_argument("--length", type=int, default=128, help="tokens in a pack")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args(argv)

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model or TOKENIZER)
    if tokenizer.eos_token_id is None:
        raise SystemExit("the tokenizer has no end-of-text token to put between documents")
    if options.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    else:
        config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=options.length)
        model = transformers.GPT2LMHeadModel(config)

    documents = padwise.Dataset({"text": docstrings()}).tokenize(tokenizer).shuffle(seed=0)
    held_out, train = (
        documents.select(rows).pack(
            options.length, overflow="split", separator=tokenizer.eos_token_id
        )
        for rows in (range(16), range(16, len(documents)))
    )
    print(train.report)

    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            options.output,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            learning_rate=5e-5 if options.model else 1e-2,
            save_strategy="no",
        ),
        data_collator=padwise.Collator(tokenizer, objective="causal"),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    print(f"loss on held-out documents: {before:.2f} before, {after:.2f} after")
    return before, after


if __name__ == "__main__":
    main()
