"""The templates, one in each file. To add one, list it here."""

from fusetir.backends.gpu.template import Template
from fusetir.backends.gpu.templates.column import Column
from fusetir.backends.gpu.templates.contraction import Contraction
from fusetir.backends.gpu.templates.lines import Lines
from fusetir.backends.gpu.templates.map import Map
from fusetir.backends.gpu.templates.plain import Plain
from fusetir.backends.gpu.templates.register_attention import RegisterAttention
from fusetir.backends.gpu.templates.register_stream import RegisterStream
from fusetir.backends.gpu.templates.row import Row
from fusetir.backends.gpu.templates.scan import RunningTotals
from fusetir.backends.gpu.templates.tensor_attention import TensorAttention
from fusetir.backends.gpu.templates.tensor_contraction import TensorContraction
from fusetir.backends.gpu.templates.tensor_stream import TensorStream
from fusetir.backends.gpu.templates.transpose import Transpose
from fusetir.backends.gpu.templates.window import SlidingWindow

TEMPLATES: tuple[type[Template], ...] = (
    TensorAttention,
    RegisterAttention,
    TensorStream,
    TensorContraction,
    RegisterStream,
    Contraction,
    RunningTotals,
    Transpose,
    Map,
    Lines,
    Column,
    Row,
    SlidingWindow,
    Plain,
)
"""Each is asked about every kernel. The more special come first, and win where prices are equal."""
