from tests.support import python, run


def test_a_worker_process_does_without_torch():
    run(python("import sys, gpuload.preparing.tasks; assert 'torch' not in sys.modules"))
