"""What a trial shows and records."""

from .base import Observer, Progress
from .batch_csv import CSVBatchLogger
from .epoch_csv import EpochCSV
from .group_meter import GroupMeter
from .meters import AverageMeter, accuracy
from .metric_log import LoggingMetrics, MetricLogger
from .profiler import Profiler
from .progress_view import ProgressView
from .speed import ElapsedRealTime, SampleCount, Speed
from .tee import Tee
from .tensorboard.scalars import TensorBoard
from .throughput import ExamplesPerSecond

__all__ = [
    "AverageMeter",
    "CSVBatchLogger",
    "ElapsedRealTime",
    "EpochCSV",
    "ExamplesPerSecond",
    "GroupMeter",
    "LoggingMetrics",
    "MetricLogger",
    "Observer",
    "Profiler",
    "Progress",
    "ProgressView",
    "SampleCount",
    "Speed",
    "Tee",
    "TensorBoard",
    "accuracy",
]
