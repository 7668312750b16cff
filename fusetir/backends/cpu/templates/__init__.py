"""One file for each template. To add one, write its file and list it here."""

from fusetir.backends.cpu.template import Template
from fusetir.backends.cpu.templates.attention import Attention
from fusetir.backends.cpu.templates.column import Column
from fusetir.backends.cpu.templates.map import Map
from fusetir.backends.cpu.templates.product import Product
from fusetir.backends.cpu.templates.quantised import Quantised
from fusetir.backends.cpu.templates.row import Row
from fusetir.backends.cpu.templates.transpose import Transpose
from fusetir.backends.cpu.templates.window import Window

TEMPLATES: tuple[type[Template], ...] = (
    Attention,
    Quantised,
    Product,
    Window,
    Row,
    Column,
    Transpose,
    Map,
)
