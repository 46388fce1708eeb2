"""What authors usually mean by a name. In each table the first pattern that matches wins."""

import re

USUAL_COUNT = 1000
USUAL_WORDS = 32000
USUAL_WIDTH = 512
USUAL_SIDE = 224
USUAL_LENGTH = 128

IMAGE_SIDE = re.compile(
    r"^(im(g|age)|input|inp|sample|crop|in|pic)_?(size|res(olution)?|side|shape|hw)$|^resolution$"
)
SCRIPTS_SIDE = re.compile(IMAGE_SIDE.pattern + r"|^(train_?)?(im(g|age)?|gt|fine|crop|train)_?(size|sz)$")
LENGTH = re.compile(
    r"^(block_size|bptt|(max_)?(seq|sequence|context|ctx|text_seq)_?(len|length|size)|n_\w*ctx|n_positions|max_?len|max_length|length"
    r"|max_position_embeddings|n(um)?_?points?|window_length|lookback|history|lag|n_his|(seq_in|his|input)_len|in_steps)$"
)

SERIES = re.compile(r"^(enc_in|c_in|in(put)?_(channels|chans)|n(um)?_?(vars|variables|features|series))$")

LATENT = re.compile(r"latent|^n?z$|z_?dim|dim_z|noise|code_?(dim|size)")

SKELETON = {
    "j": re.compile(r"^(n|num)_?(joints?|point|nodes?)(_in)?$"),
    "m": re.compile(r"^(n|num)_?persons?$"),
    "t": re.compile(r"^(n_|num_)?frames?$|^window_size$|^clip_len$"),
    "c": re.compile(r"^in_(chans|channels|features)$"),
}
"""By the letter that an axis of a clip of poses usually has, what its size is called."""

_SIZES = [
    (r"vocab|n_?tok(en)?s?$|num_(text_)?tokens|n_words|num_words|num_embed(dings)?$", USUAL_WORDS),
    (r"class(es)?$|n_?cls|labels$|n_?categories|num_outputs", 1000),
    (r"kv_?heads?|key_value_heads|local_heads", 8),
    (r"head_?(dim|size|width|channels)|dim_?head|^d_?(k|v|q|head)$", 64),
    (r"heads?$", 8),
    (r"patch", 16),
    (r"window", 7),
    (r"kernel|^k$|ksize|^ks$|filter_size|filt_size", 3),
    (r"^(stride|s|dilation|groups?|g)$|stride$|dilation|batch", 1),
    (r"pad(ding)?_?(idx|id|token)|_idx$|_id$|index$|^idx$|^i$", 0),
    (r"^(pad|padding|p)$", 1),
    (r"top_?k|per_tok|activated|^(up)?scale(_factor)?$|factor$|^level$", 2),
    (r"experts?$|groups$|^rank$|^r$|cardinality|anchors", 8),
    (r"expan(d|sion)|mult(iplier)?$|ratio$|reduction|radius|stages$|levels$|scales$", 4),
    (r"layers?$|depth$|blocks?$|^n$|repeats?$|n_?enc|n_?dec", 6),
    (r"time_?steps|^t$|steps$", 1000),
    (IMAGE_SIDE.pattern + r"|^(height|h|w)$|im(g|age)_(h|w)", USUAL_SIDE),
    (LENGTH.pattern + r"|len(gth)?$|position", 1024),
    (
        r"^(n|num|img|image|input|in)_?(colou?rs|bands)$|^(nc|input_nc|output_nc|in_chans|n_channels|channels?_img|img_ch\w*)$",
        3,
    ),
    (LATENT.pattern, 128),
    (r"(^|_)(ff|ffn|mlp|inner|intermediate|feedforward)($|_)|d_?ff", 4 * USUAL_WIDTH),
    (r"mels?$", 80),
    (r"sampl(e|ing)_rate|^sr$", 16000),
    (r"actions?($|_)", 8),
    (
        r"chan|planes|filters|^(in|out|mid|hidden)_?(ch|c)s?$|^c_?(in|out|\d)?$|^(ch|inp|oup|nf|ngf|ndf|nin|nout|ni)$|_ch$",
        64,
    ),
    (r"dim|hid|emb|width|feat|size$|^d_|^d$|units|state$|^n_?in|^n_?out", USUAL_WIDTH),
    (r"^(n|num|nb)_|_(num|count)$", 16),
]
_OTHERS = [
    (r"drop|prob$|^p_|smooth", ["0.1"]),
    (r"eps", ["1e-5"]),
    (r"momentum|decay|thresh|temp|init_|^lr$|(?<!dilation_)(?<!sample_)(?<!sampling_)rate$", ["0.5", "1"]),
    (r"^(alpha|beta|gamma|tau|sigma|std|margin|lam\w*|weight\w*)$", ["0.5", "1"]),
    (r"^(use|is|has|with|do|no|add|apply|enable|return|tie|share|pre|learn|output)_|bias$",
     ["False", "True"]),
    (r"^(bn|bidirectional|causal|residual|affine|inplace|training|inference|verbose|bilinear|batch_first)$",
     ["False", "True"]),
    (r"pretrained|checkpoint|ckpt|path$|file$|weights$|^logger$|^writer$", ["None", "False"]),
    (r"device", ["'cpu'"]),
    (r"dtype", ["torch.float32"]),
    (r"^(act|activation|nonlin)\w*$|_act(ivation)?(_\w+)?$",
     ["'relu'", "nn.ReLU()", "nn.ReLU", "F.relu", "None"]),
    (r"^(batch_?)?norm(_layer|_cls|_fn|_type|_cfg|alization)?$",
     ["nn.BatchNorm2d", "nn.LayerNorm", "'batch'", "None", "True"]),
    (r"^name$|_name$", ["'model'"]),
    (r"(im(g|age)|input|in|obs\w*)_(shape|dims)$", [f"(3, {USUAL_SIDE}, {USUAL_SIDE})", f"({USUAL_WIDTH},)"]),
]  # fmt: skip

CONFIG = re.compile(
    r"^(\w+_)?(cfgs?|conf|configs?|args|opts?|options|h?params|hps?|h|settings|flags)$", re.IGNORECASE
)
CONFIG_CLASS = re.compile(r"(Config|Configuration|Cfg|Args|Arguments|Options|Params|Dimensions|Settings)$")
LAYER = re.compile(
    r"(^|_)(fn|module|model|net|network|layer|encoder|decoder|backbone|head|body|block|attn|attention|embed|sublayer|generator|transformer|neck|stem)$"
)

# The arguments of `forward`.
TOKENS = re.compile(r"(^|_)(ids?|idx|tokens?|text|words?|indices|captions?|seq|sentences?|src|tgt|trg)$")
TIMESTEP = re.compile(r"^(t|ts|times?|time_?steps?|steps?|sigmas?|noise_levels?)$")
STEP_NUMBER = re.compile(r"^(batch|optimizer|dataloader)_(idx|index|nb)$")
LABEL = re.compile(r"^(y|c|labels?|class(es)?|class_\w+|targets?|gt\w*|cond)$")
MASK = re.compile(r"mask|_bias$")
LENGTHS = re.compile(r"len(gth)?s?$")
POSITIONS = re.compile(r"(^|_)pos(itions?)?(_ids)?$")
STATE = re.compile(r"^(hidden|h|h0|hx|states?|past\w*|cache|kv_cache|mems?|prev\w*)$")
SIDE = re.compile(r"^(h|w|height|width)$", re.IGNORECASE)
SIZE = re.compile(r"(^|_)(size|shape|hw)$")
GRAPH = re.compile(r"^adj|edge_?(index|idx)")
HEADS = re.compile(r"^(q|k|v|query|key|value|queries|keys|values)$")
FROM_DATA = re.compile(r"(n|num|nb)_?(class(es)?|labels?|tokens?|features?)$|vocab_?size$", re.IGNORECASE)
ACCUMULATION = re.compile(r"accum|grad_?acc|acc_?(steps?|iters?)|update_?freq", re.IGNORECASE)
SET_UP = re.compile(r"^(set_?up|init_(cache|kv)|prepare|build|allocate|post_init)")


def _plain(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def size_for(name: str) -> int | None:
    return next((size for pattern, size in _SIZES if re.search(pattern, _plain(name))), None)


def others_for(name: str) -> list[str]:
    """Values that are not sizes, as Python."""
    return next((values for pattern, values in _OTHERS if re.search(pattern, _plain(name))), [])
