"""Decides which LoRA adapters a request runs with."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from outrider.api.adapters import AdapterScales
from outrider.api.config import MAX_ADAPTER_SCALE, LoraAdapter
from outrider.api.errors import RequestError, check_number
from outrider.api.params import with_changes
from outrider.frontend.requests import GenerateRequest


class AdapterChoices:
    """A model's adapters, in the order of their ids, with the scales that apply by default."""

    def __init__(self, adapters: Sequence[LoraAdapter]) -> None:
        self.all, self._configured = list(adapters), list(adapters)

    @property
    def fingerprint_suffix(self) -> str:
        """Tell default scales that were set while serving from those in the model's fingerprint."""
        now = _defaults(self.all)
        return "" if now == _defaults(self._configured) else f"-{_digest(now)[:8]}"

    def set_default_scales(self, given: AdapterScales) -> None:
        """Set these scales, and all others to 0. Requests under way keep theirs."""
        scales = dict(self._checked(given))
        self.all = [replace(each, scale=scales.get(id_, 0.0)) for id_, each in enumerate(self.all)]

    def applied_to(self, request: GenerateRequest) -> GenerateRequest:
        """Settle the request's adapters, and make them a part of its cache salt.

        So the prefix cache, lookup and a cluster's routing all keep different adapters apart.
        """
        given, name = request.options.adapters, request.adapter_name
        if name is not None:
            if given is not None:
                raise RequestError(f"the model {name!r} is an adapter, so leave out lora", "lora")
            given = ((self.id_of(name), 1.0),)
        scales = _defaults(self.all) if given is None else self._checked(given)
        params = request.params
        if scales:
            params = with_changes(params, cache_salt=_digest((params.cache_salt, scales)))
        return replace(request, params=params, options=replace(request.options, adapters=scales))

    def id_of(self, name: str) -> int:
        names = [each.name for each in self.all]
        if name not in names:
            known = ", ".join(filter(None, names)) or "none has a name"
            raise RequestError(f"no adapter is called {name!r} ({known})", "model")
        return names.index(name)

    def _checked(self, given: AdapterScales) -> AdapterScales:
        """Sort the scales and drop the zeros, so that equal requests look equal."""
        count = len(self.all)
        for id_, scale in given:
            if not 0 <= id_ < count:
                known = f"the ids are 0 to {count - 1}" if count else "load one with --lora"
                raise RequestError(f"lora: there is no adapter {id_}; {known}", "lora")
            check_number("lora", scale, -MAX_ADAPTER_SCALE, MAX_ADAPTER_SCALE, RequestError)
        if len(dict(given)) < len(given):
            raise RequestError("lora names an adapter twice", "lora")
        return tuple(sorted((id_, float(scale)) for id_, scale in given if scale))


def _defaults(adapters: Sequence[LoraAdapter]) -> AdapterScales:
    return tuple((id_, float(each.scale)) for id_, each in enumerate(adapters) if each.scale)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
