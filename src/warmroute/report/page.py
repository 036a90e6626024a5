"""One HTML file that needs nothing else: a conclusion, its evidence, the settings and the terms."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

# The greys and the signal colours are the dashboard's.
_STYLE = """
:root { --line: #e4e7ec; --quiet: #626b7d; --accent: #3056d3 }
* { box-sizing: border-box }
body { font: 15px/1.5 system-ui, sans-serif; color: #161b26; background: #f5f6f8;
  max-width: 70rem; margin: 0 auto; padding: 2rem 1rem; overflow-wrap: break-word }
h1 { font-size: .8rem; letter-spacing: .06em; text-transform: uppercase; color: var(--quiet) }
h1, h2, p, dl, dd, ul, figure { margin: 0 }
h2 { font-size: 1rem }
header { margin-bottom: 1.5rem; max-width: 56rem }
header p { margin-top: .4rem }
.conclusion { font-size: clamp(1.2rem, 3vw, 1.6rem); line-height: 1.3; font-weight: 600;
  margin: .4rem 0 .7rem }
section, figure { background: #fff; border: 1px solid var(--line); border-radius: 10px;
  padding: 1rem; margin-bottom: 1rem; min-width: 0 }
.caption, .mark { color: var(--quiet); font-size: .87rem }
.warnings { background: #fff8eb; border-color: #f0cf94; padding: .7rem 1rem }
.warnings ul { padding-left: 1.1rem }
/* The shade at the right edge shows only while there is more to scroll to. */
.scroll { overflow-x: auto; margin-top: .5rem; background:
  linear-gradient(#fff, #fff) right / 1rem 100% no-repeat local,
  linear-gradient(to left, #0003, #0000) right / .7rem 100% no-repeat }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .92rem;
  width: 100% }
th, td { padding: .35rem .6rem; text-align: right; border-bottom: 1px solid var(--line) }
th { color: var(--quiet); font-size: .8rem; font-weight: 500; vertical-align: bottom }
td { white-space: nowrap }
tr:last-child td { border: 0 }
tr > :first-child { text-align: left; padding-left: 0 }
td.long { white-space: normal; min-width: 10rem; max-width: 26rem; text-align: left }
.bad { color: #c4221b; font-weight: 600 }
summary { color: var(--accent); cursor: pointer; margin-top: .5rem }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 15rem), 1fr));
  gap: .6rem 1.5rem; margin-top: .6rem; font-size: .9rem }
dt { color: var(--quiet) }
#terms dl { grid-template-columns: repeat(auto-fill, minmax(min(100%, 26rem), 1fr)) }
#terms dt { color: inherit; font-weight: 600 }
.charts { display: grid; column-gap: 1rem;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, 26rem), 1fr)) }
.charts > figure:first-child:nth-last-child(odd) { grid-column: 1 / -1 }
.plot { padding: 2rem 1rem 2.8rem 3rem }
.plot > svg { display: block; width: 100%; height: 12rem; font-size: 12px; fill: var(--quiet) }
svg { overflow: visible }
.keys { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: .87rem }
.key { min-width: 0 }
.key i { display: inline-block; width: .7em; height: .7em; margin-right: .4em; border-radius: 50% }
/* A value follows its name. At the far end, it would seem to label the dashed line. */
.bar { display: grid; grid-template-columns: minmax(0, max-content) 1fr; column-gap: .6rem;
  margin-top: .6rem; font-size: .9rem }
.bar > :nth-child(2) { font-weight: 600; white-space: nowrap }
.mark { margin-top: .2rem }
.track { grid-column: 1 / -1; position: relative; height: .7rem; background: #f0f2f5 }
.track i { position: absolute; height: 100% }
.track s { position: absolute; inset-block: -.2rem; border-left: 2px dashed #161b26 }
@media (max-width: 30rem) {
  body { padding: 1rem .6rem }
  section, figure { padding: .7rem }
  table { font-size: .85rem }
  th, td { padding-inline: .4rem }
}
"""


def page(title: str, conclusion: Sequence[str], *parts: str) -> str:
    """The first sentence of `conclusion` is the headline. `parts` are HTML already."""
    headline, *rest = map(prose, conclusion)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
        f'<header><h1>{escape(title)}</h1><p class="conclusion">{headline}</p>'
        f"{''.join(f'<p>{sentence}</p>' for sentence in rest)}</header>{''.join(parts)}</html>\n"
    )


def prose(text: str) -> str:
    """As HTML, in which a long path breaks between its parts."""
    return re.sub(r"(?<=\w)/(?=\w\w)", r"\g<0><wbr>", escape(text))


def heading(title: str, caption: str) -> str:
    return f'<h2>{prose(title)}</h2><p class="caption">{prose(caption)}</p>'


def warnings(sentences: Iterable[str]) -> str:
    items = "".join(f"<li>{prose(sentence)}</li>" for sentence in sentences)
    return items and f'<section class="warnings"><ul>{items}</ul></section>'


def charts(*figures: str) -> str:
    return f'<div class="charts">{"".join(figures)}</div>'


def settings(values: Mapping[str, str], title: str = "Settings") -> str:
    return f'<section class="settings"><h2>{prose(title)}</h2>{_pairs(values)}</section>'


def terms(meanings: Mapping[str, str]) -> str:
    return f'<section id="terms"><h2>Terms</h2>{_pairs(meanings)}</section>'


def _pairs(values: Mapping[str, str]) -> str:
    each = (f"<div><dt>{prose(k)}</dt><dd>{prose(v)}</dd></div>" for k, v in values.items())
    return f"<dl>{''.join(each)}</dl>"
