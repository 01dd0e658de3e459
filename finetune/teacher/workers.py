"""Concurrent requests to a teacher, with a progress bar that shows the tokens used."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tqdm import tqdm

from finetune.teacher.base import Teacher


@contextmanager
def start_workers(teacher: Teacher, concurrency: int) -> Iterator[ThreadPoolExecutor]:
    """On exit, queued jobs are cancelled. Requests in flight are already paid for, so they are awaited."""
    executor = ThreadPoolExecutor(concurrency, thread_name_prefix="teacher")
    try:
        yield executor
    except BaseException:
        teacher.client.stop_retries()
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def create_progress_bar(row_count: int) -> tqdm:
    return tqdm(total=row_count, unit="row", disable=None)


def update_progress_bar(progress: tqdm, teacher: Teacher, row_count: int) -> None:
    progress.set_postfix_str(format_token_usage(teacher), refresh=False)
    progress.update(row_count)


def format_token_usage(teacher: Teacher) -> str:
    return f"{teacher.client.input_token_count:,} input and {teacher.client.output_token_count:,} output tokens"
