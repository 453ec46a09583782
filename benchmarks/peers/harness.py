"""Scores pairs with one of lm-evaluation-harness's back ends, in the peers' environment."""

import json
import sys
import time

import lm_eval.models  # noqa: F401 - registers them
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

kind, settings, pairs = json.load(sys.stdin)
model = get_model(kind)(**settings)
started = time.perf_counter()
scores = model.loglikelihood([Instance("loglikelihood", {}, tuple(pair), 0) for pair in pairs])
print(json.dumps([time.perf_counter() - started, scores]))
