"""What a trial shows and records."""

from .base import Observer, Progress
from .meters import AverageMeter, GroupMeter, accuracy
from .metric_log import CSVBatchLogger, EpochCSV, LoggingMetrics, MetricLogger
from .progress_view import ProgressView
from .speed import ElapsedRealTime, ExamplesPerSecond, Profiler, SampleCount, Speed
from .tensorboard import TensorBoard
from .text_log import Tee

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
