"""`outrider generate`: continues one prompt."""

import contextlib
import sys
from argparse import Namespace

from outrider.cli.options.sampling import params_from, with_fallbacks
from outrider.cli.terminal import ReplyPrinter
from outrider.loading.loader import load
from outrider.service.service import Service


def run(arguments: Namespace) -> None:
    params = params_from(arguments)
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    with contextlib.closing(Service(load(arguments.settings.config()))) as service:
        params = with_fallbacks(params, arguments, service.model.defaults)
        printer = ReplyPrinter(service)
        printer.introduce()
        printer.show(service.generate([text], params, report_drafts=True))
