"""Results without elements, which the ops still give some memory."""

from tests.support.processes import python

# Paddle 2 keeps the deleter of a tensor over foreign memory in a thread-local.
FREED_ELSEWHERE = """
import threading
import paddle
import paddle_fast as pf

encoder = pf.accelerate(paddle.nn.Transformer(8, 2, 1, 1, 8).encoder)
encoder.eval()
with paddle.no_grad():
    results = [encoder(paddle.zeros([0, 3, 8]))]
print(list(results[0].shape))
thread = threading.Thread(target=results.clear)
thread.start()
thread.join()
"""


def test_another_thread_may_free_one():
    assert python(FREED_ELSEWHERE).stdout == "[0, 3, 8]\n"
