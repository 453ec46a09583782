"""What made a file of results, kept in a hidden file beside it so that --resume can tell another run from its own."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.checkpoints.identity import files_digest, json_digest, values_digest
from launcher.cli.console import log
from launcher.errors import InputError, brief
from launcher.preflight.stages import Preflight
from launcher.tokenizer.input_processor import InputProcessor
from launcher.util.atomic_write import atomic_write, start_of

_FORMAT = 1
_MOST_BYTES = 1 << 20
_START = b'{"launch_run": '
_CHANGE_NO_RESULT = ("no_speculation", "truncate")  # each line has the prompt's tokens, which are checked
_MAY_BE_LARGE = ("ban", "json_schema", "regex")
_LONGEST_KEPT = 10_000  # characters of each of those

# A record that lacks one of these is of a run without that option.
_BEFORE_THEY_WERE_OPTIONS = {
    "min_p": 0,
    "typical_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram": 0,
    "min_new_tokens": 0,
    "min_length": 0,
    "ban": [],
    "logit_bias": {},
    "stop_token": [],
    "beams": 1,
    "json_schema": None,
    "regex": None,
}


@dataclass(frozen=True)
class RunRecord:
    """The `.FILE.run` record of one results file, as this run would write it."""

    results: Path
    preflight: Preflight
    processor: InputProcessor

    @property
    def path(self) -> Path:
        results = self.results.resolve()
        return results.with_name(f".{results.name}.run")

    def vouches_for(self, first_result: Any) -> bool:
        """Whether there is a record of the file that starts so. It raises if that record is of another run."""
        stored = self._stored()
        if stored is None or stored["first_result"] != json_digest(first_result):
            return False
        changes = [
            f"{name} {brief(value, 40)}, not {brief(self._settings[name], 40)}"
            for name, value in (_BEFORE_THEY_WERE_OPTIONS | stored["settings"]).items()
            if value != self._settings.get(name, value)
        ]
        if not self._has_weights(stored):
            changes.append(f"other weights, which were at {brief(stored['checkpoint'], 300)}")
        if changes:
            raise InputError(
                f"cannot resume: {self.results} was made with {'; '.join(changes)}. Use the same as before, or "
                f"another --output. ({self.path} records them.)"
            )
        return True

    def weights(self) -> dict[str, Any]:
        """The record's keys for the weights. Remote ones are known by their files, which saves reading them."""
        checkpoint = self.preflight.source.checkpoint
        files = files_digest(self.preflight.source)
        is_local = not self.preflight.source.is_on_hub and all(isinstance(path, Path) for path in checkpoint.files)
        return {"checkpoint": str(self.preflight.source), "files": files, "values": self._values if is_local else None}

    def write(self, weights: dict[str, Any], first_result: Any) -> None:
        """Writes the record. The first result ties it to the file, which someone may later replace."""
        record = {
            "launch_run": _FORMAT,
            "first_result": json_digest(first_result),
            **weights,
            "settings": self._settings,
        }
        try:
            is_a_record = start_of(self.path, _MOST_BYTES).startswith(_START)
            with atomic_write(self.path, overwrite=is_a_record) as temporary:
                temporary.write_text(json.dumps(record) + "\n")
        except (OSError, InputError):
            log.warning("cannot write %s, so --resume will know less about this run", self.path)

    def _has_weights(self, stored: dict[str, Any]) -> bool:
        if stored["files"] == files_digest(self.preflight.source):
            return True
        return bool(stored["values"] and stored["values"] == self._values)

    @cached_property
    def _values(self) -> str:
        return values_digest(*self.preflight.base, self.preflight.source.adapter)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """All else that decides results. Later releases read these keys, so none may change its name or meaning."""
        processor = self.processor
        spec = self.preflight.spec
        tokenizer = processor.vocabulary.tokenizer
        options = {name: value for name, value in asdict(processor.params).items() if name not in _CHANGE_NO_RESULT}
        if options["max_new_tokens"] is None:
            options["max_new_tokens"] = processor.default_new_tokens
        for name in _MAY_BE_LARGE:
            text = json.dumps(options[name])
            if len(text) > _LONGEST_KEPT:
                options[name] = f"with the digest {json_digest(text)}"
        settings = {
            **options,
            "precision": self.preflight.run.precision,
            "context": processor.context,
            "end_tokens": processor.vocabulary.end_tokens,
            "tokenizer": json_digest(tokenizer.get_vocab()) if tokenizer else None,
            # What no weight shows.
            "heads": spec.heads,
            "windows": spec.windows,
            "rotary_dims": spec.rotary_dims,
            "activation": spec.activation,
            "norm_epsilon": spec.norm_epsilon,
            "scaled_attention": spec.scaled_attention,
            "rotary_base": spec.rotary_base,
            "parallel_block": spec.parallel_block,
            "shared_norm": spec.shared_norm,
            "qkv_cores": spec.qkv_cores,
        }
        return dict(json.loads(json.dumps(settings)))  # as they come back from the file

    def _stored(self) -> dict[str, Any] | None:
        content = start_of(self.path, _MOST_BYTES)
        if not content.startswith(_START):
            return None
        try:
            return dict(json.loads(content))
        except ValueError:
            raise InputError(f"cannot resume: {self.path} is damaged. Delete it to go on without it.") from None
