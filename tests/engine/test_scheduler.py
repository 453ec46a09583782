"""The scheduler and its pages under random work, with a stand-in for the model that keeps token ids in the pages."""

import json
import random
import zlib
from collections import Counter

import numpy as np
import pytest

from launcher.engine.outputs import Candidate, TokenScore
from launcher.engine.scheduled_batch import PICK, ScheduledBatch
from launcher.engine.scheduler import Scheduler
from launcher.engine.sequence import Sequence
from launcher.mesh.shapes import PAGE, StepShape, WorkShape
from launcher.sampling_params import SamplingParams
from launcher.tokenizer.input_processor import InputProcessor
from launcher.tokenizer.vocabulary import Vocabulary
from tests.reference.decoding import beam_search

VOCABULARY = Vocabulary(50, 50, (), None)


def following(views):
    """The stand-in's next token, from the tokens that each kind of layer has in view."""
    return zlib.crc32(bytes(token for view in views for token in view)) % 50


def stand_in_logprobs(views):
    return -np.random.default_rng(zlib.crc32(bytes(token for view in views for token in view))).uniform(0, 9, 50)


def alone(prompt, count, windows):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tokens[-(window or len(tokens)) :] for window in windows))
    return tokens


def new_sequence(prompt, count, context=2048, scope="", logprobs=False):
    params = SamplingParams(max_new_tokens=count, temperature=0, logprobs=logprobs)
    return Sequence(prompt, 0, InputProcessor(VOCABULARY, context, params), 0, cache_scope=scope)


class Harness:
    def __init__(self, shape, windows=(None,), replicas=1, is_dynamic=True, seed=0):
        self.scheduler = Scheduler(shape, windows, replicas, is_dynamic)
        self.shape, self.windows, self.is_dynamic, self.chance = shape, windows, is_dynamic, random.Random(seed)
        self.cache = {}

    def step(self):
        chunks = self.scheduler.schedule()
        if chunks and not any(chunk.is_prefill for chunk in chunks):
            chunks = [self.with_draft_tokens(chunk) for chunk in chunks]
        batch = self.scheduler.batch_of(chunks)
        assert ScheduledBatch.from_json(json.loads(json.dumps(batch.to_json()))).to_json() == batch.to_json()
        assert max(Counter(chunk.replica for chunk in chunks).values(), default=0) <= self.shape.max_seqs
        if batch.is_prefill and not self.is_dynamic:
            assert all(chunk.is_prefill for chunk in chunks)
            assert StepShape.for_prefill(chunks, self.shape)
        for entry in batch.entries:
            self.copy_pages(entry)
        scores = [self.run(entry) for entry in batch.entries]
        for chunk, own in zip(chunks, scores, strict=True):
            self.scheduler.update(chunk, own)
        self.check_pages()
        return chunks

    def with_draft_tokens(self, chunk):
        """Some right ones, and then perhaps wrong ones."""
        count = self.chance.randint(0, min(chunk.room, 5))
        tokens = alone(chunk.sequence.tokens, count, self.windows)[chunk.stop :]
        return chunk.with_draft_tokens([token if self.chance.random() < 0.8 else 49 - token for token in tokens])

    def copy_pages(self, entry):
        for kind, source in enumerate(entry.copy_from):
            target = entry.block_tables[kind][entry.start // PAGE]
            for slot in range(PAGE):
                self.cache[entry.replica, kind, target, slot] = self.cache.get((entry.replica, kind, source, slot))

    def run(self, entry):
        pools = self.scheduler.managers[entry.replica].pools

        def slot(kind, position):
            return entry.replica, kind, entry.block_tables[kind][position // PAGE], position % PAGE

        for kind, pool in enumerate(pools):
            for position, token in enumerate(entry.tokens, entry.start):
                assert pool.ref_counts[slot(kind, position)[2]] == 1, "a shared or free page is written"
                self.cache[slot(kind, position)] = token
        scores = []
        for stop, known in enumerate(entry.next_tokens, entry.stop - len(entry.next_tokens) + 1):
            spans = [range(max(0, stop - (window or stop)), stop) for window in self.windows]
            views = [[self.cache[slot(kind, position)] for position in span] for kind, span in enumerate(spans)]
            scores.append(TokenScore(following(views) if known == PICK else known, -float(stop), (), ()))
        if scores and entry.options.candidates:
            values = stand_in_logprobs(views)
            best = np.argsort(-values)[: entry.options.candidates].tolist()
            scores[-1] = scores[-1]._replace(candidates=[Candidate(each, values[each], -1) for each in best])
        return scores

    def check_pages(self):
        for manager in self.scheduler.managers:
            for kind, pool in enumerate(manager.pools):
                tables = [own[kind] for own in manager.tables.values()]
                held = Counter(page for table in tables for page in table.pages[table.first_held :])
                assert pool.ref_counts == [held[page] for page in range(pool.size)]
                assert pool.available == pool.size - len(held)

    def finish(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        while not all(sequence.is_ended for sequence in sequences):
            self.step()

    def pages_held(self, kind=0):
        pool = self.scheduler.managers[0].pools[kind]
        return pool.size - pool.available


@pytest.mark.parametrize("seed", range(24))
def test_no_page_leaks_none_is_written_while_shared_and_no_sequence_starves(seed):
    chance = random.Random(seed)
    windows = chance.choice([(None,), (None, 70), (9,), (130, None, 1)])
    shape = WorkShape(chance.choice([2, 5, 8]), 384, chance.choice([6, 7, 9]), 256)
    harness = Harness(shape, windows, chance.choice([1, 1, 2]), seed % 2 == 0, seed)
    texts = [chance.choices(range(50), k=300) for _ in range(3)]
    running, finished, arrivals = {}, 0, 0
    for step in range(10_000):
        while harness.scheduler.room and arrivals < 30 and chance.random() < 0.5:
            prompt = chance.choice(texts)[: chance.choice([1, 2, 60, 63, 64, 65, 120, 128, 129, 300])]
            count = chance.choice([0, 1, 10, 80])
            sequence = new_sequence(prompt, count, 384, chance.choice("ab"), chance.random() < 0.2)
            harness.scheduler.add(sequence)
            running[sequence], arrivals = (alone(prompt, count, windows), step), arrivals + 1
        if running and chance.random() < 0.01:
            cancelled = chance.choice(list(running))
            harness.scheduler.remove(cancelled)
            del running[cancelled]
        harness.step()
        for sequence in [each for each in running if each.is_ended]:
            assert sequence.tokens == running.pop(sequence)[0]
            first_scored = 1 if sequence.params.logprobs else sequence.prompt_length
            scored = [-score.logprob for score in sequence.prompt_scores + sequence.scores]
            assert scored == list(range(first_scored, len(sequence.tokens)))  # each once, preempted or not
            finished += 1
        # At worst, all that were there before it run one after another, and as many again that pass it.
        assert all(step - arrived < 2 * 16 * 85 for _, arrived in running.values())
        if arrivals == 30 and not running:
            break
    assert finished > 15 and not running
    assert all(pool.available == pool.size for manager in harness.scheduler.managers for pool in manager.pools)


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_the_last_in_rank_is_preempted_and_ends_as_it_would_alone(is_dynamic):
    harness = Harness(WorkShape(3, 384, 6), is_dynamic=is_dynamic)
    sequences = [new_sequence([number] * 10, 300) for number in range(3)]
    harness.finish(*sequences)
    assert harness.scheduler.preemptions >= 2
    assert [each.tokens for each in sequences] == [alone([number] * 10, 300, (None,)) for number in range(3)]
    assert [each.num_reused for each in sequences] == [0, 0, 0]


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_long_prompt_is_not_passed_for_ever(is_dynamic):
    harness = Harness(WorkShape(4, 1024, 16), is_dynamic=is_dynamic)
    harness.scheduler.add(new_sequence([1] * 70, 30))
    harness.step()
    long = new_sequence([2] * 1000, 2)  # it needs every page
    harness.scheduler.add(long)
    for number in range(200):
        if harness.scheduler.room:
            harness.scheduler.add(new_sequence([number % 50] * 5, 30))
        harness.step()
    assert long.finish_reason == "length"


@pytest.mark.parametrize("windows", [(None,), (None, 256)])
@pytest.mark.parametrize("is_dynamic", [True, False])
def test_samples_compute_and_hold_their_prompt_once(windows, is_dynamic):
    harness = Harness(WorkShape.holding(8, 2048), windows, is_dynamic=is_dynamic)
    prompt = random.Random(0).choices(range(50), k=1500)
    samples = [new_sequence(prompt, 32) for _ in range(8)]
    for sample in samples:
        harness.scheduler.add(sample)
    while not all(sample.new_tokens for sample in samples):
        harness.step()
    assert harness.pages_held() == 23 + 8
    assert [sample.num_reused for sample in samples] == [0] + [1472] * 7


def test_a_local_layer_gives_back_the_pages_behind_its_window():
    harness = Harness(WorkShape.holding(1, 2048), (None, 100))
    sequence = new_sequence([3] * 1000, 500)
    harness.scheduler.add(sequence)
    while sequence.new_tokens < 400:
        harness.step()
        assert harness.pages_held(1) <= 3
    assert harness.pages_held(0) >= 22


def test_pages_are_reused_only_within_a_scope_and_up_to_the_first_difference():
    harness = Harness(WorkShape.holding(4, 1024))
    text = random.Random(0).choices(range(49), k=300)
    changed = [*text[:130], 49, *text[131:]]
    cases = [(text, "a", 0), (text, "b", 0), (text, "a", 256), (changed, "a", 128), (text[:256], "a", 192)]
    for prompt, scope, reused in cases:
        sequence = new_sequence(prompt, 1, scope=scope)
        harness.finish(sequence)
        assert sequence.num_reused == reused


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_no_more_start_than_the_pages_will_hold(is_dynamic):
    harness = Harness(WorkShape(32, 1024, 64), is_dynamic=is_dynamic)
    sequences = [new_sequence([number] * 168, 32) for number in range(32)]
    for sequence in sequences:
        harness.scheduler.add(sequence)
    in_flight = []
    while not all(sequence.is_ended for sequence in sequences):
        harness.step()
        in_flight.append(len(harness.scheduler.managers[0].tables))
    assert (max(in_flight), harness.scheduler.preemptions) == (16, 0)


def new_search(prompt, count, samples=1, **options):
    params = SamplingParams(max_new_tokens=count, temperature=0, samples=samples, **options)
    processor = InputProcessor(VOCABULARY, 384, params)
    return [Sequence(prompt, sample, processor, 0) for sample in range(samples)]


@pytest.mark.parametrize("seed", range(16))
def test_beams_find_the_same_however_short_rows_and_pages_are(seed):
    chance = random.Random(seed)
    windows = chance.choice([(None,), (None, 70), (9,)])
    shape = WorkShape(chance.choice([1, 3, 8]), 192, chance.choice([3, 4, 12]), 256)
    harness = Harness(shape, windows, chance.choice([1, 2]), seed % 2 == 0, seed)

    def logprobs(tokens):
        return stand_in_logprobs(tokens[-(window or len(tokens)) :] for window in windows)

    expected = {}
    for _ in range(5):
        prompt, count = chance.choices(range(50), k=chance.choice([1, 58, 63, 64, 125])), chance.choice([1, 12])
        options = {"beams": chance.choice([2, 4]), "stop_token": [3, 4], "length_penalty": chance.choice([0, 1, 2])}
        search = new_search(prompt, count, chance.choice([1, 2]), **options)
        expected |= zip(search, beam_search(logprobs, prompt, count, **options), strict=False)
        expected[new_sequence(prompt, 20, 192)] = alone(prompt, 20, windows)[len(prompt) :]
    waiting, running = list(expected), []
    for _ in range(3000):
        while waiting and harness.scheduler.room:
            running.append(waiting.pop(0))
            harness.scheduler.add(running[-1])
        harness.step()
        running = [each for each in running if not each.is_ended]
        if running and chance.random() < 0.01:
            cancelled = running.pop(chance.randrange(len(running)))
            harness.scheduler.remove(cancelled)
            del expected[cancelled]
        if not (waiting or running):
            break
    assert [each.completion().tokens for each in expected] == list(expected.values())
    assert all(pool.available == pool.size for manager in harness.scheduler.managers for pool in manager.pools)
    assert harness.scheduler.room == shape.max_seqs * len(harness.scheduler.managers)


def test_beams_and_their_samples_compute_and_hold_their_prompt_once():
    harness = Harness(WorkShape.holding(4, 384))
    search = new_search(random.Random(0).choices(range(50), k=330), 20, samples=3, beams=4)
    for sequence in search:
        harness.scheduler.add(sequence)
    computed = 0
    while not search[-1].is_ended:
        computed += sum(chunk.stop - chunk.start for chunk in harness.step())
        assert harness.pages_held() <= 5 + 4
    assert computed == 330 + 4 * 19
