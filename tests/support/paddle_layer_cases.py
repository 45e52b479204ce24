"""Cases that are whole layers or small models."""


def with_lengths(p, rnn):
    class Model(p.nn.Layer):
        def forward(self, sequence, lengths):
            return self.rnn(sequence, sequence_length=lengths)

    model = Model()
    model.rnn = rnn
    return model


def in_place(p):
    class Model(p.nn.Layer):
        def forward(self, a):
            b = self.linear(a)
            before = b * 2
            b[:, 1] = 0.0
            b[0] += before[1]
            return before, b

    model = Model()
    model.linear = p.nn.Linear(5, 3)
    return model


def control_flow(p, a):
    """A branch on the data, and a loop in which a tensor grows."""

    def turn(count, rows):
        more = p.static.nn.cond(count > 0, lambda: rows[-1:] * 2, lambda: a[:1] + 1)
        return [count + 1, p.concat([rows, more])]

    start = [p.full([1], 0, "int64"), p.reshape(a * 1, [-1, 5])]
    grown = p.static.nn.while_loop(lambda count, rows: count < 3, turn, start)
    return [
        *grown,
        *(p.static.nn.cond(a.sum() * sign > 0, lambda: a[1:] * 2, lambda: a - 1) for sign in (1, -1)),
    ]


def deformable(p, fixed, offsets):
    options = {"stride": [1, 2], "deformable_groups": 2, "groups": 2}
    masks = [None, p.F.sigmoid(offsets[:, :8])]
    return [
        p.vision.ops.deform_conv2d(fixed, offsets, p.weight(6, 2, 2, 2), mask=m, **options) for m in masks
    ]


def selections(p, boxes, scores):
    found = [p.nonzero(scores > 0.8), p.masked_select(scores, scores > 0.8), p.vision.ops.nms(boxes[0], 0.4)]
    for gaussian in (False, True):
        options = {"use_gaussian": gaussian, "background_label": -gaussian, "normalized": gaussian}
        found += p.vision.ops.matrix_nms(boxes, scores, 0.3, 0.2, 20, 12, **options, return_index=True)
    return found


def decoding_loop(p):
    class Model(p.nn.Layer):
        def forward(self, a):
            state, steps = a, p.zeros([4, 5])
            for step in range(p.cast(a.abs().max() > 0, "int64") * 4):
                state = p.tanh(self.linear(state))
                steps[step] = state[0]
                if state.sum() > 100:
                    break
            return steps

    model = Model()
    model.linear = p.nn.Linear(5, 5)
    return model


STATIC = {"control_flow": control_flow, "deformable": deformable, "selections": selections}

# Whole layers, exported as users do it, with paddle.jit.save.
LAYERS = {
    "lstm": lambda p, sequence: p.nn.LSTM(4, 3, 2, "bidirect"),
    "lstm_with_lengths": lambda p, sequence, lengths: with_lengths(p, p.nn.LSTM(4, 3)),
    "gru": lambda p, sequence: p.nn.GRU(4, 3, 2, "bidirect", time_major=True),
    "simple_rnn": lambda p, sequence: p.nn.SimpleRNN(4, 3, activation="relu"),
    "transformer": lambda p, sequence: p.nn.TransformerEncoderLayer(4, 2, 8),
    "in_place": lambda p, a: in_place(p),
    "decoding_loop": lambda p, a: decoding_loop(p),
}


def detector(p, head, image_size):
    """A convolution, a decoder, and then an NMS of several images at once."""
    features = p.F.conv2d(head, p.weight(16, 16, 1, 1))
    boxes, scores = p.vision.ops.yolo_box(features, image_size, [10, 13, 46, 60], 3, 0.01, 32)
    found = p.vision.ops.matrix_nms(boxes, scores.transpose([0, 2, 1]), 0.1, 0.1, 10, 5)[0]
    found = p.static.nn.cond(found.sum() > 0, lambda: found + features.mean(), lambda: found * 2)
    counter = p.full([1], 0, "int64")
    found = p.static.nn.while_loop(lambda i, v: i < 3, lambda i, v: [i + 1, v * 2], [counter, found])[1]
    return [found, boxes]


REFUSED = {"detector": detector}
