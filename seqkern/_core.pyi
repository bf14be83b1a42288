from seqkern._bind.arguments import *
from seqkern._bind.bitcode import *
from seqkern._bind.borrowed import *
from seqkern._bind.cells import *
from seqkern._bind.concat import *
from seqkern._bind.crf import *
from seqkern._bind.dense import *
from seqkern._bind.frames import *
from seqkern._bind.indexing import *
from seqkern._bind.layout import *
from seqkern._bind.offsets import *
from seqkern._bind.optim import *
from seqkern._bind.paddle import *
from seqkern._bind.paths import *
from seqkern._bind.plans import *
from seqkern._bind.pooling import *
from seqkern._bind.recurrent import *
from seqkern._bind.softmax import *
from seqkern._bind.tape import *
from seqkern._bind.trees import *

TARGET: str
TARGETS: tuple[str, ...]
VNNI: bool
HAS_VECTORS: bool
