"""Chats as whole samples: the ids that the model meets in use, with labels for the answers."""

import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipetrain.data.chat.parsing import Chat, reasoning
from pipetrain.data.chat.template import ChatTemplate
from pipetrain.data.dataset import IGNORED
from pipetrain.data.info import DataInfo
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.token_rows import fit
from pipetrain.data.tokenizers.tokenizer import Passage, Pretrained, Tokenizer
from pipetrain.utils.errors import RefusedError


class Sample(NamedTuple):
    where: str
    ids: np.ndarray
    labels: np.ndarray


class ChatSamples:
    def __init__(self, tokenizer: Tokenizer, *, pairs: bool, day: datetime.date, counts_prompts: bool = False) -> None:
        """With `pairs`, an encoder gets the ids and a decoder the labels.

        A template that prints today's date gets `day`, which must be the same for every rank and every resume.
        """
        self.tokenizer, self.pairs, self.counts_prompts = tokenizer, pairs, counts_prompts
        self._template = None
        if isinstance(tokenizer, Pretrained) and tokenizer.has_chat_template and not pairs:
            self._template = ChatTemplate(tokenizer, day)
        self.style = "its chat template" if self._template else "no chat template"
        is_dated = self._template is not None and self._template.prints_date
        self.fingerprint = [tokenizer.fingerprint, pairs, day.isoformat() if is_dated else None, counts_prompts]
        self.template_has_end_token = self._template is not None and any(self._template.end_tokens)

    def info(self) -> DataInfo:
        info = self.tokenizer.info()
        if self._template is None or not self._template.end_tokens:
            return info
        ends = [int(ids[-1]) for ids in self.tokenizer.encode(self._template.end_tokens)]
        return dataclasses.replace(info, end_token_ids=tuple(dict.fromkeys((*info.end_token_ids, *ends))))

    def encode(self, chats: Sequence[Chat], stats: ReadStats) -> Iterator[Sample]:
        """One sample or more for each chat, in order, with all their special tokens. None is cut."""
        for chat in chats:
            if self.counts_prompts and chat.has_unwanted_answer:
                raise RefusedError(
                    f"{chat.where}: an answer is marked not to be trained on, but data.train_on_prompts counts every "
                    "token. Remove the record, or the setting."
                )
        if self._template:
            return self._templated(chats, self._template, stats)
        for chat in chats:
            self._check_plain(chat, stats)
        return self._pairs(chats) if self.pairs else self._plain(chats)

    def cut(self, sample: Sample, limit: int | None) -> Sample | None:
        """`sample` itself if it fits, and None if no counted token is left.

        A source keeps its closing tokens. An answer that is cut gets none, as it does not end there.
        """
        where, ids, labels = sample
        if limit is None or max(len(ids), len(labels)) <= limit:
            return sample
        if self.pairs:
            prefix, suffix = self.tokenizer.prefix, self.tokenizer.suffix
            ids = fit(ids[len(prefix) : len(ids) - len(suffix)], prefix, suffix, limit)[0]
        sample = Sample(where, ids[:limit], labels[:limit])
        return sample if self.teaches(sample) else None

    def teaches(self, sample: Sample) -> bool:
        """A causal model does not predict its first token."""
        return bool((sample.labels[0 if self.pairs else 1 :] != IGNORED).any())

    def _templated(self, chats: Sequence[Chat], template: ChatTemplate, stats: ReadStats) -> Iterator[Sample]:
        passages = [(chat.where, passage) for chat in chats for passage in template.passages(chat, stats)]
        encoded = self.tokenizer.encode_passages([passage for _, passage in passages])
        for (where, _), (ids, counted) in zip(passages, encoded):
            yield self._sample(where, ids, counted)

    def _plain(self, chats: Sequence[Chat]) -> Iterator[Sample]:
        """The end token goes in by its id, as not every tokenizer finds it at the end of a word."""
        tokenizer, ending = self.tokenizer, self.tokenizer.ending()
        exchanges = [list(_exchanges(chat, tokenizer.end_text)) for chat in chats]
        encoded = iter(tokenizer.encode_passages([passage for passages in exchanges for passage in passages]))
        for chat, passages in zip(chats, exchanges):
            ids, counted = list(tokenizer.prefix), [False] * len(tokenizer.prefix)
            for number, passage in enumerate(passages):
                new_ids, new_counted = next(encoded)
                skip = 1 if number and tokenizer.end_text else 0
                ids += [*new_ids[skip:].tolist(), *ending]
                counted += [*new_counted[skip:].tolist(), *[bool(passage.spans)] * len(ending)]
            yield self._sample(chat.where, np.array(ids), np.array(counted))

    def _sample(self, where: str, ids: np.ndarray, counted: np.ndarray) -> Sample:
        ids = ids.astype(np.int32)
        return Sample(where, ids, np.where(counted | self.counts_prompts, ids, np.int32(IGNORED)))

    def _pairs(self, chats: Sequence[Chat]) -> Iterator[Sample]:
        """Each answer is a target, the last one first, and all before it is its source."""
        tokenizer = self.tokenizer
        prefix, suffix = tokenizer.target_specials()
        answers = [(chat, number) for chat in chats for number in reversed(chat.answers)]
        sources = ["\n".join(turn["content"] for turn in chat.turns[:number]) for chat, number in answers]
        targets = [chat.turns[number]["content"] for chat, number in answers]
        for (chat, _), source, target in zip(answers, tokenizer.encode(sources), tokenizer.encode_targets(targets)):
            ids = np.concatenate([tokenizer.prefix, source, tokenizer.suffix])
            labels = np.concatenate([prefix, target, suffix or tokenizer.ending()])
            yield Sample(chat.where, ids.astype(np.int32), labels.astype(np.int32))

    def _check_plain(self, chat: Chat, stats: ReadStats) -> None:
        extras: list[str] = [key for key in ("tools", "documents") if key in chat.settings]
        extras += ["tool calls" for turn in chat.turns if "tool_calls" in turn]
        extras += ["reasoning" for number in chat.answers if reasoning(chat.turns[number])]
        if extras:
            cause = "seq2seq uses none" if self.pairs else f"the tokenizer {self.tokenizer.name} has none"
            raise RefusedError(
                f"{chat.where}: only a chat template can write the record's {extras[0]}, and {cause}. Move that into "
                "a turn's content, remove it, or train a causal model with a data.chat_template that writes it."
            )
        if self.pairs and chat.answers[0] == 0:
            raise RefusedError(
                f"{chat.where}: the chat opens with an answer, which has no source. Give it 'weight': 0."
            )
        for key in sorted({key for turn in chat.turns for key in turn} - {"role", "content"}):
            stats.add(f"records with a turn whose {key[:40]!r} is not used without a chat template", chat.where)


def _exchanges(chat: Chat, end_text: str) -> Iterator[Passage]:
    """The turns up to each answer's end. The later ones begin with `end_text`, to be encoded as they are after it."""
    text = ""
    for number, turn in enumerate(chat.turns[: chat.answers[-1] + 1]):
        content = turn["content"]
        if turn["role"] == "assistant" and content.strip():
            yield Passage(text + content, [(len(text), len(text + content))] if number in chat.answers else [])
            text = end_text
        else:
            text += content + "\n"
