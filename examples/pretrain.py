"""From folders of raw text to a mixed, packed run on several ranks, which resumes if it is killed.

torchrun --nproc-per-node 2 examples/pretrain.py web=0.6 books=0.3 code=0.1 --output run
"""

import argparse
import contextlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

import padwise


def mixed_packs(
    weights: dict[str, float], tokenizer: PreTrainedTokenizerBase, given: argparse.Namespace
) -> padwise.Dataset:
    """One rank tokenizes each folder into the cache. The others, and later runs, map it."""
    if tokenizer.eos_token_id is None:
        raise SystemExit("the tokenizer has no end-of-text token to put between documents")
    cache = given.output / "cache"
    sources = {
        folder: padwise.Dataset(folder, cache_dir=cache).tokenize(tokenizer) for folder in weights
    }
    mixed = padwise.mix(sources, weights, size=given.tokens)
    if dist.get_rank() == 0:
        print(mixed.report, flush=True)
    return mixed.pack(given.length, overflow="split", separator=tokenizer.eos_token_id)


def train(given: argparse.Namespace) -> None:
    weights = {it.rpartition("=")[0]: float(it.rpartition("=")[2]) for it in given.sources}
    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer)
    packs = mixed_packs(weights, tokenizer, given)
    collator = padwise.Collator(tokenizer, objective="causal")
    loader = padwise.Loader(packs, collator, batch_size=2, shuffle=True)

    torch.manual_seed(0)
    small = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **small)
    model = DistributedDataParallel(LlamaForCausalLM(config))
    optimizer = torch.optim.AdamW(model.parameters())

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, done = given.output / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step, (batches, targets) in enumerate(loader.steps(given.accumulate), done + 1):
        loss = torch.zeros(())
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else model.no_sync():
                share = model(**batch, num_items_in_batch=targets).loss
                (share * dist.get_world_size()).backward()  # DDP takes the mean over the ranks.
            loss += share.detach()
        dist.all_reduce(loss)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            if step % given.save_every == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, partial := checkpoint.with_suffix(".partial"))
                partial.replace(checkpoint)
            print(f"step {step}: loss {loss.item():.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", metavar="FOLDER=WEIGHT")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, help="by default, until a folder would repeat")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--accumulate", type=int, default=2, help="batches in a step")
    parser.add_argument("--save-every", type=int, default=5)
    given = parser.parse_args()
    dist.init_process_group("gloo")
    train(given)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
