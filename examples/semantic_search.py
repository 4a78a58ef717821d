"""Searches Python's language reference by meaning, with a top-k that is fused into the product.

python examples/semantic_search.py [QUERY ...] [--model NAME_OR_FOLDER] [--top K] [--passages N]

It needs `transformers`, which downloads all-MiniLM-L6-v2 (90 MB) on first use. It runs on a GPU if there is one. The
text comes with the standard library. It exits with 1 if its scores disagree with PyTorch's.
"""

import argparse
import sys
import textwrap
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import tilewright as tw

QUERIES = [
    "What happens when a loop ends without a break?",
    "When is an object's memory freed?",
    "Why does my default list keep its contents between calls?",
]
MIN_WORDS, BATCH = 20, 32


def paragraphs():
    """Each distinct one, with its topic."""
    split = ((each.split(), topic) for topic, text in topics.items() for each in text.split("\n\n"))
    return {" ".join(words): topic for words, topic in split if len(words) >= MIN_WORDS}


@torch.no_grad()
def embed(texts, tokenizer, model):
    """The mean of each text's token states, at unit length. So a dot product is a cosine."""
    means = []
    for start in range(0, len(texts), BATCH):
        tokens = tokenizer(texts[start : start + BATCH], padding=True, truncation=True, max_length=256)
        tokens = tokens.convert_to_tensors("pt").to(model.device)
        means.append((model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(means))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("queries", nargs="*", default=QUERIES, metavar="QUERY")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--top", type=int, default=3, choices=range(1, 33), metavar="K", help="from 1 to 32")
    parser.add_argument("--passages", type=int, help="how many to search; by default all")
    options = parser.parse_args(arguments)

    topic_of = paragraphs()
    passages = sorted(list(topic_of)[: options.passages], key=len)  # A batch of like lengths has little padding.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModel.from_pretrained(options.model).to("cuda" if torch.cuda.is_available() else "cpu").eval()
    corpus, queries = (embed(texts, tokenizer, model) for texts in (passages, options.queries))

    best = tw.matmul(queries, corpus.T, epilogue=lambda cosines: tw.topk(cosines, options.top))

    for query, scores, indices in zip(options.queries, best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"\n{query}")
        for score, index in zip(scores, indices, strict=True):
            print(f"  {score:.3f} [{topic_of[passages[index]]}] {textwrap.shorten(passages[index], 100)}")

    cosines = queries @ corpus.T
    wanted = cosines.topk(options.top).values
    agrees = all(torch.allclose(each, wanted, atol=1e-5) for each in (best.values, cosines.gather(1, best.indices)))
    print(f"\nThe best of {len(passages):,} passages {'agree' if agrees else 'DISAGREE'} with torch.topk's.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
