"""softmax(q k' * scale, masked) v, a few keys at a time, so that the scores never leave the block.

A vector's lanes are four queries. Their sums so far are rescaled whenever a larger score turns up.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from converters.kernels.functions import exp_of_negative
from converters.kernels.gpu.blocks import (
    GLOBAL,
    LANES,
    SHARED,
    VECTOR_BYTES,
    Block,
    Kernel,
    Launch,
    Place,
    gathered,
    lane_of,
    load_channels,
    load_from,
    store_to,
    with_lanes_past,
)
from converters.kernels.gpu.reductions import of_team
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    at_most,
    ceiling,
    choose,
    floats,
    fma,
    loop,
    round_up,
    when,
)
from converters.kernels.layers.attention import FloatAttention, Heads
from converters.kernels.layers.layer import Read
from converters.kernels.layers.windows import LOWEST, larger

_TEAM, _TEAMS = 16, 8  # A team of threads shares four queries.
_QUERIES = _TEAMS * LANES


class AttentionKernel(Kernel[FloatAttention]):
    THREADS = _TEAM * _TEAMS

    def __init__(self, layer: FloatAttention) -> None:
        super().__init__(layer)
        self._heads, self._depth = layer.output.channels // layer.v.size, round_up(layer.q.size, LANES)
        self._channels = 1 << (ceiling(layer.v.size, _TEAM) - 1).bit_length()  # Of the result, for each thread.
        widest = max(self._depth, self._channels * _TEAM)
        self._keys = 64 if widest <= 64 else 32  # At a time.
        self._key_bytes = (widest | LANES) * FLOAT_BYTES  # An odd number of vectors, so that keys lie in other banks.
        # After the teams' exchange: the queries by channel, the keys and then the values, and the weights by key.
        self._queries_at = self.THREADS * VECTOR_BYTES
        self._tokens_at = self._queries_at + self._depth * _QUERIES * FLOAT_BYTES
        self._weights_at = self._tokens_at + self._keys * self._key_bytes
        self.shared_bytes = self._weights_at + self._keys * _TEAMS * VECTOR_BYTES

    def launch(self, output: Place, processors: Int) -> Launch:
        return Launch(output.batch * self._heads * ceiling(output.height * output.width, _QUERIES))

    def write(self, block: Block) -> None:
        layer, team, member = self.layer, block.thread // _TEAM, block.thread % _TEAM
        queries, keys = block.output.height * block.output.width, _token_count(block, layer.k)
        tiles = ceiling(queries, _QUERIES)
        first_query, image, head = block.index % tiles * _QUERIES, *_divided(block.index // tiles, self._heads)
        own_queries = [first_query + team * LANES + lane for lane in range(LANES)]
        for query, channel, vector in self._fetched(block, layer.q, image, head, first_query, _QUERIES):
            for lane in range(LANES):
                address = block.shared + self._queries_at + ((channel + lane) * _QUERIES + query) * FLOAT_BYTES
                store_to(SHARED, address, lane_of(vector, lane, 1))
        top, total = Variable(floats(LANES, LOWEST)), Variable(floats(LANES, 0))
        sums = [Variable(floats(LANES, 0)) for _ in range(self._channels)]
        own_weights = block.shared + self._weights_at + team * (self._keys * VECTOR_BYTES)
        for first_key in loop(0, keys, self._keys):
            self._stage(block, layer.k, image, head, first_key)
            scores = []
            for turn, product in enumerate(self._products(block, team, member)):
                key = first_key + member + turn * _TEAM
                score = self._masked(block, product * layer.scale, image, head, own_queries, at_most(key, keys - 1))
                scores.append(choose(key < keys, score, -np.inf))
            new_top = of_team(block, "max", functools.reduce(larger, scores, top.value), team * _TEAM, _TEAM)
            fading, top.value = exp_of_negative(top.value - new_top), new_top
            for so_far in (total, *sums):
                so_far.value *= fading
            for turn, score in enumerate(scores):
                total.value += (weight := exp_of_negative(score - new_top))
                store_to(SHARED, own_weights + (member + turn * _TEAM) * VECTOR_BYTES, weight)
            self._stage(block, layer.v, image, head, first_key)
            self._mix(block, sums, own_weights, member)
            block.barrier()
        factor = 1.0 / of_team(block, "sum", total.value, team * _TEAM, _TEAM)
        for index, result in enumerate(item.value * factor for item in sums):
            channel = member * self._channels + index
            for lane, query in enumerate(own_queries):
                with when((query < queries) & (channel < layer.v.size)):
                    address = block.output.at(image * queries + query) + (head * layer.v.size + channel) * FLOAT_BYTES
                    store_to(GLOBAL, address, lane_of(result, lane, 1))

    def _fetched(
        self, block: Block, heads: Heads, image: Int, head: Int, first: Int, count: int
    ) -> Iterator[tuple[Int, Int, Value]]:
        """This thread's share of `count` tokens: which of them, which channels, and the values. Zeros pad both."""
        place, tokens, vectors = block[heads.read], _token_count(block, heads), ceiling(heads.size, LANES)
        head_bytes = place.width * place.pitch if heads.are_rows else heads.size * FLOAT_BYTES
        start, one_head = (
            place.at(place.number(image, 0, 0)) + head * head_bytes,
            Read(heads.read.tensor, heads.read.first, heads.size),
        )
        for item in range(0, count * vectors, self.THREADS):
            token, vector = _divided((block.thread + item) % (count * vectors), vectors)
            values = load_channels(one_head, start + at_most(first + token, tokens - 1) * place.pitch, vector * LANES)
            values = with_lanes_past(values, vector * LANES, heads.size, 0)
            yield token, vector * LANES, choose(first + token < tokens, values, 0.0)

    def _stage(self, block: Block, heads: Heads, image: Int, head: Int, first: Int) -> None:
        for key, channel, vector in list(self._fetched(block, heads, image, head, first, self._keys)):
            store_to(SHARED, block.shared + self._tokens_at + key * self._key_bytes + channel * FLOAT_BYTES, vector)
        block.barrier()

    def _products(self, block: Block, team: Int, member: Int) -> list[Value]:
        sums = [Variable(floats(LANES, 0)) for _ in range(self._keys // _TEAM)]
        for channel in loop(0, self._depth, LANES):
            queries = block.shared + self._queries_at + channel * (_QUERIES * FLOAT_BYTES) + team * VECTOR_BYTES
            by_channel = [load_from(SHARED, queries + lane * _QUERIES * FLOAT_BYTES) for lane in range(LANES)]
            keys = block.shared + self._tokens_at + member * self._key_bytes + channel * FLOAT_BYTES
            for turn, total in enumerate(sums):
                key = load_from(SHARED, keys + turn * _TEAM * self._key_bytes)
                for lane, query in enumerate(by_channel):
                    total.value = fma(query, lane_of(key, lane), total.value)
        return [total.value for total in sums]

    def _masked(self, block: Block, score: Value, image: Int, head: Int, queries: list[Int], key: Int) -> Value:
        for mask in self.layer.masks:
            place, keys = block[mask.read], 1 if mask.keys == 1 else _token_count(block, self.layer.k)
            first = place.number(image % place.batch, at_most(head, place.height - 1), 0 if mask.keys == 1 else key)
            given = gathered([place.at(first + at_most(query * keys, place.width - keys)) for query in queries])
            score = score + given if mask.filler is None else choose(given != 0.0, mask.filler, score)
        return score

    def _mix(self, block: Block, sums: list[Variable], weights: Int, member: Int) -> None:
        values, width = block.shared + self._tokens_at + member * (len(sums) * FLOAT_BYTES), min(len(sums), LANES)
        for first in loop(0, self._keys, 8):
            for key in (first + step for step in range(8)):
                weight = load_from(SHARED, weights + key * VECTOR_BYTES)
                for start in range(0, len(sums), width):
                    value = load_from(SHARED, values + key * self._key_bytes + start * FLOAT_BYTES, width)
                    for lane, total in enumerate(sums[start : start + width]):
                        total.value = fma(weight, lane_of(value, lane), total.value)


def _divided(number: Int, divisor: Int) -> tuple[Int, Int]:
    return number // divisor, number % divisor


def _token_count(block: Block, heads: Heads) -> Int:
    place = block[heads.read]
    return place.width if heads.are_rows else place.width * place.height
