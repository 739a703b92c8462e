"""The order as docs/order.md states it, one sample at a time. It shares no code with the library."""

import functools
import hashlib
import itertools
import math
from fractions import Fraction

M32, M64 = 2**32 - 1, 2**64 - 1


def key(*words):
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, words)).encode(), digest_size=8).digest(), "little")


def splitmix(i, key):
    x = (i * 0x9E3779B97F4A7C15 + key) & M64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & M64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & M64
    return x ^ x >> 31


def shuffled(items, key):
    return [items[i] for i in sorted(range(len(items)), key=lambda i: splitmix(i, key))]


def permute(x, size, key):
    lows = 2 ** max(4, size.bit_length() // 2)
    highs = max(16, -(-size // lows))

    def draw(half, round, below):
        h = ((half ^ (key & M32) + round * (key >> 32)) & M32) * 0x21F0AAAD & M32
        return ((h ^ h >> 15) * 0x735A2D97 & M32) * below >> 32

    while True:
        high, low = divmod(x, lows)
        for round in range(0, 8, 2):
            high = (high + draw(low, round, highs)) % highs
            low = (low + draw(high, round + 1, lows)) % lows
        if (x := high * lows + low) < size:
            return x


def windows(slices, sizes, limit):
    """Each slice is a list of samples, and has its size in `sizes`."""

    def fewest(rest):
        count, room = 0, 0
        for size in rest:
            count, room = (count, room) if size <= room else (count + 1, limit)
            room -= size
        return count

    while slices:
        ends = list(itertools.accumulate(sizes, initial=0))
        left = fewest(sizes)
        allowed = [n for n in range(1, len(ends)) if ends[n] <= limit and fewest(sizes[n:]) < left]
        cut = min(allowed, key=lambda n: (abs(ends[n] - ends[-1] // left), -n))
        yield [sample for rows in slices[:cut] for sample in rows]
        slices, sizes = slices[cut:], sizes[cut:]


def epoch_order(counts, shuffle, seed, epoch, lanes, window, shift=0, least_room=None):
    numbers = itertools.count()
    shards = []  # each a list of (sample, shard, slice)
    for shard, count in enumerate(counts):
        if slices := -(-count // window):
            sizes = [count // slices + (nth < count % slices) for nth in range(slices)]
            shards.append([(next(numbers), shard, nth) for nth, size in enumerate(sizes) for _ in range(size)])
    if shuffle:
        shards = shuffled(shards, key("shards", seed) if shuffle == "local" else key("shards", seed, epoch))
    run, total, order = itertools.chain(*shards), sum(counts), {}
    for lane in ((i - shift * (shuffle == "local")) % lanes for i in range(lanes)):
        own = itertools.islice(run, max(0, -(-(total - lane) // lanes)))
        parts = [list(part) for _, part in itertools.groupby(own, lambda row: row[1])]
        if shuffle == "local":
            parts = shuffled(parts, key("lane", seed, epoch, lane))
        slices = [list(rows) for part in parts for _, rows in itertools.groupby(part, lambda row: row[2])]
        sizes = list(map(len, slices))
        for number, shard in enumerate(rows[0][1] for rows in slices) if least_room else ():
            sizes[number] = max(sizes[number], min(window, least_room[shard] * sizes[number] // counts[shard]))
        order[lane] = []
        for number, held in enumerate(windows([[row[0] for row in rows] for rows in slices], sizes, window)):
            mix = key("window", seed, epoch, lane, number)
            order[lane] += [held[permute(i, len(held), mix) if shuffle else i] for i in range(len(held))]
    return [order[p % lanes][p // lanes] for p in range(total)]


def round_at_random(rates, total, key):
    """Round each rate up or down, so that they add up to `total`. This is ordered pivotal sampling."""
    times, first = [math.floor(rate) for rate in rates], splitmix(len(rates), key) % len(rates)
    holder, held = first, 0
    for item in [*range(first, len(rates)), *range(first)]:
        chance, fraction = Fraction(splitmix(item, key) >> 33, 2**31), rates[item] % 1
        held += fraction
        if held < 1:  # One of the two takes both fractions.
            holder = item if chance * held < fraction else holder
        else:  # One of the two is drawn, and the other holds what is left.
            drawn, holder = (holder, item) if chance * (2 - held) < 1 - fraction else (item, holder)
            times[drawn], held = times[drawn] + 1, held - 1
    times[holder] += total - sum(times)
    return times


def sampled_order(rates, shuffle, seed, epoch, lanes, window):
    """The rows of one epoch of a Sampled. `rates` has a list for each shard, with the rate of each of its rows."""
    rates = [[Fraction(math.ceil(rate * 2**31), 2**31) for rate in shard] for shard in rates]
    sums = list(map(sum, rates))
    total = math.floor(sum(sums) + Fraction(1, 2))
    if any(0 < sum(rate % 1 for rate in shard) < 1 for shard in rates):
        total = max(total, sum(map(math.floor, sums)) + 1)
    counts, rows, first = round_at_random(sums, total, key("counts", seed, epoch)), [], 0
    for shard, count in zip(rates, counts, strict=True):
        if count:
            times = round_at_random(shard, count, key("rows", key("seed", seed, epoch) >> 2, first))
            rows += [first + row for row, own in enumerate(times) for _ in range(own)]
        first += len(shard)
    loaded = sum(len(shard) for shard, count in zip(rates, round_at_random(sums, total, 0), strict=True) if count)
    least_room = [len(shard) * total // loaded for shard in rates]
    return [rows[n] for n in epoch_order(counts, shuffle, seed, epoch, lanes, window, least_room=least_room)]


@functools.cache
def stagger(lane, lanes, depth):
    base = (2, 3, 5, 7, 11, 13)[depth]

    def mirrored(number):
        return Fraction(number % base + mirrored(number // base), base) if number else 0

    rank = sorted(range(lanes), key=mirrored).index(lane)
    return (2 * rank + 1) * 2**31 // (2 * lanes)


def whose_turn(turn, weights, lane, lanes, depth=0):
    """`weights` is a dict from source to weight."""
    if len(weights) == 1:
        return next(iter(weights))
    items = list(weights.items())
    left, right = dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
    share = max(1, sum(left.values()) * 2**31 // sum(weights.values()))
    before, after = ((own * share + stagger(lane, lanes, depth)) // 2**31 for own in (turn, turn + 1))
    turn, side = (before, left) if after > before else (turn - before, right)
    return whose_turn(turn, side, lane, lanes, depth + 1)


class Source:
    """A source of a mixture. It deals its epochs to the mixture's lanes, as they run out."""

    def __init__(self, counts, shuffle, seed):
        self.counts, self.shuffle, self.seed = counts, shuffle, seed
        self.epochs, self.queues, self.dealt = itertools.count(), [], 0

    def deal(self, epoch, order):
        for position, sample in enumerate(order):
            self.queues[self.dealt % len(self.queues)].append((epoch, position % len(self.queues), sample))
            self.dealt += 1

    def set_lanes(self, lanes):
        if lanes == len(self.queues):
            return
        left = sorted(itertools.chain(*self.queues), key=lambda item: item[:2])
        self.queues, self.dealt = [[] for _ in range(lanes)], 0
        for epoch, items in itertools.groupby(left, lambda item: item[0]):
            samples = [sample for _, _, sample in items]
            rest = iter(samples)
            by_lane = [list(itertools.islice(rest, len(range(lane, len(samples), lanes)))) for lane in range(lanes)]
            self.deal(epoch, [by_lane[p % lanes][p // lanes] for p in range(len(samples))])

    def take(self, lane, window):
        while not self.queues[lane]:
            epoch, lanes = next(self.epochs), len(self.queues)
            self.deal(epoch, epoch_order(self.counts, self.shuffle, self.seed, epoch, lanes, window, self.dealt))
        epoch, _, sample = self.queues[lane].pop(0)
        return epoch, sample


class Mixture:
    """The endless run of (source's name, its epoch, its sample). `sources` is a dict from name to (counts, weight)."""

    def __init__(self, sources, shuffle, seed, lanes, window):
        self.shuffle, self.seed, self.position, self.sources = shuffle, seed, 0, {}
        self.change(sources, lanes, window)

    def change(self, sources, lanes, window):
        self.weights = {name: Fraction(str(weight)) for name, (_, weight) in sources.items() if weight}
        self.lanes, self.window = lanes, window
        for name in self.weights:
            new = Source(sources[name][0], self.shuffle, key("source", self.seed, name))
            self.sources.setdefault(name, new).set_lanes(lanes)

    def __iter__(self):
        return self

    def __next__(self):
        turn, lane = divmod(self.position, self.lanes)
        self.position += 1
        source = self.sources[name := whose_turn(turn, self.weights, lane, self.lanes)]
        share = self.window * self.weights[name] // sum(self.weights.values())
        return name, *source.take(lane, max(share, min(max(source.counts), self.window)))


def batches(order, lanes, batch_size, world_size, drop_last=False, pad_last=False, before=0):
    """For each rank, its batches, with -1 for padding. A mixture counts the positions `before` this epoch too."""
    stride, total = batch_size * world_size, len(order)
    steps = [list(range(start, min(start + stride, total))) for start in range(0, total, stride)]
    if drop_last and len(steps[-1]) < stride:
        steps.pop()
    while not (drop_last or pad_last) and len(steps[-1]) < world_size:
        steps[-1].insert(0, steps[-2].pop())
    dealt = [[] for _ in range(world_size)]
    for step in steps:
        step = [before + p for p in step]
        queue = iter(sorted(step, key=lambda p: (p % lanes % world_size, p % lanes, p)))
        for rank in range(world_size):
            own = [order[next(queue) - before] for p in step if p % world_size == rank]
            dealt[rank].append(own + [-1] * (batch_size - len(own)) * pad_last)
    return dealt
