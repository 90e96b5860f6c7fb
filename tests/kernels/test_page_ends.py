import sys

import pytest
from surroundings import python


@pytest.mark.skipif(sys.platform != "linux", reason="it protects a page through libc")
def test_packing_interleaved_weights_reads_nothing_past_their_end(host):
    script = """
        import ctypes, mmap
        size = 1 << 21
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), "u1")
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
        weights = memory[:size].view("f4").reshape(512, 256, 2, 2)
        weights[...] = 1
        print(np.unique(dnn.conv_transpose(np.ones((1, 8, 8, 512), "f4").transpose(0, 3, 1, 2), weights, stride=2)))
    """
    assert python(script) == "[512.]"
