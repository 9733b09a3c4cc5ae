"""The corpora that a run's settings name: their files, their shares and their tokens."""

import logging
from fractions import Fraction
from pathlib import Path

import xxhash

from swarm.config import Config
from swarm.data import prepared
from swarm.data.columns import Pair, Wanted
from swarm.data.corpus import built_in_text
from swarm.data.prepared import DATA_VERSION, Corpus
from swarm.data.sources import find_files, split_weight
from swarm.data.tokenizers import Piece, Tokenizer
from swarm.errors import UsageError
from swarm.tasks.splitting import WeightedCorpus

log = logging.getLogger(__name__)


class DataFiles:
    """Without weights, all of `--data` is one corpus. With any, each path is one, and has weight 1 unless it says."""

    def __init__(self, config: Config) -> None:
        pair = Pair(config.prompt_column, config.reply_column)
        self._wanted: Wanted = pair if any(pair) else config.text_column
        if any(pair) and not config.data:
            raise UsageError("--prompt-column and --reply-column need --data")
        for given in (given for given in config.validation_data if split_weight(given)[1]):
            raise UsageError(f"--validation-data takes no weights, since each sample counts once: {given}")
        self._held_out = find_files(config.validation_data, use="validation")
        named = [split_weight(given) for given in config.data]
        if len(named) > 1 and any(weight for _, weight in named):
            total = sum(weight or Fraction(1) for _, weight in named)
            self._corpora = [
                (path, (weight or Fraction(1)) / total, find_files([path], self._held_out)) for path, weight in named
            ]
            self._check_apart()
        else:
            self._corpora = [("", Fraction(1), find_files([path for path, _ in named], self._held_out))]

    def alphabet(self) -> str:
        groups = [files for _, _, files in self._corpora]
        texts = [prepared.alphabet(files, self._wanted) if files else built_in_text() for files in groups]
        held_out = prepared.alphabet(self._held_out, self._wanted) if self._held_out else ""
        return "".join(sorted(set(held_out).union(*texts)))

    def read(
        self, tokenizer: Tokenizer, context: int, version: int, quiet: bool = False
    ) -> tuple[list[WeightedCorpus], Corpus | None]:
        """The corpora to train on, and the one of `--validation-data`."""

        def tokens(files: list[Path]) -> Corpus:
            if not files:
                return _built_in(tokenizer)
            return prepared.corpus(files, self._wanted, tokenizer, context, version, quiet)

        corpora = [WeightedCorpus(name, share, tokens(files)) for name, share, files in self._corpora]
        return corpora, tokens(self._held_out) if self._held_out else None

    def version_for(self, begun_with: int, tokenizer: Tokenizer, context: int) -> int:
        """The data version that a resumed run goes on with: today's if that gives it the same tokens."""
        if begun_with > DATA_VERSION:
            raise UsageError("this run was begun by a newer swarm, which reads data files in another way: upgrade")
        if begun_with == DATA_VERSION or isinstance(self._wanted, Pair) or len(self._corpora) > 1:
            return DATA_VERSION
        then = self._digests(tokenizer, context, begun_with)
        if then is None or then == self._digests(tokenizer, context, DATA_VERSION):
            return DATA_VERSION
        log.warning(
            "this run was begun by an earlier swarm, whose tokens or loss mask for these files have since been "
            "corrected. It keeps the old ones; for the corrected ones, start a new run with --init-from this one"
        )
        return begun_with

    def _digests(self, tokenizer: Tokenizer, context: int, version: int) -> tuple[str, str | None] | None:
        """None if this version refuses the files."""
        try:
            corpora, held_out = self.read(tokenizer, context, version, quiet=True)
        except UsageError:
            return None
        return digest_of(corpora), held_out.digest if held_out else None

    def _check_apart(self) -> None:
        """A file in two corpora would be trained on in one and held out in the other."""
        owners: dict[Path, str] = {}
        for name, _, files in self._corpora:
            for file in files:
                if (real := file.resolve()) in owners:
                    raise UsageError(f"{file} is in both {owners[real]} and {name}: a file can have only one weight")
                owners[real] = name


def digest_of(corpora: list[WeightedCorpus]) -> str:
    """The shares count too, since they decide which sample stands at a position."""
    if len(corpora) == 1:
        return corpora[0].corpus.digest
    return xxhash.xxh3_64_hexdigest(" ".join(f"{each.corpus.digest}:{each.share}" for each in corpora).encode())


def _built_in(tokenizer: Tokenizer) -> Corpus:
    (tokens,) = tokenizer.encode_pieces([Piece("", built_in_text())])
    return Corpus(tokens, xxhash.xxh3_64_hexdigest(tokens.data), int(tokens.max()))
