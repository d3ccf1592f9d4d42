"""An answer's final number is read by value, and what is not a plain number is never taken for one."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.generation.numbers import final_number

READ = {
    "1234.5": ["1,234.50", "$1234.5", r"\boxed{1234.5}", r"$\boxed{\$1{,}234.50}$", "**1 234.5** euros", "1.2345e3"],
    "3/4": ["3/4", "0.75", "It is .75.", r"\frac{3}{4}", r"\boxed{\dfrac34}", "¾ of a cup", "6 / 8", "7.5 × 10⁻¹"],
    "3/2": ["1 1/2 cups", "1½", r"1\frac{1}{2}", "1 and 1/2"],
    "-5": ["-5", "x = −5", "-$5", "$-5", "It is negative 5.", "#### -5", r"\boxed{-5}", "x = - 5", "(-5)"],
    "-1/2": [r"-\frac{1}{2}", r"\boxed{-\frac{1}{2}}", r"The answer is $-\frac12$.", r"\frac{-1}{2}"],
    "2500000": ["2.5 million", "$2.5M", "2,500k", "25,00,000", r"2.5 \times 10^{6}", r"2,\!500,\!000"],
    "25": [
        "25 m^2",
        "25 cm²",
        r"\boxed{25\text{ m}^2}",
        "25%",
        r"25^\circ",
        "25kg of CO2",
        "25 months",
        "２５",
        "Total:\n- 25",
    ],
    "18": [
        "She makes 9 * 2 = $<<9*2=18>>18 a day.\n#### 18",
        "#### 18\n\nQuestion 2: What is 5 + 7?",
        "The answer is 18 dollars for 9 eggs.",
        "**Final Answer:** $18.\n\nShe sells 9 eggs.",
        "The answer is 9 * 2 = 18.",
        "The answer is 18 (9 * 2 = 18 for 9 eggs).",
        "Answer: 16 eggs are laid on each day. She sells 9, and makes 18.",
        "The answer is 20. Wait, that is wrong. It is 18.",
        r"\boxed{20} Actually, it is 18.",
        r"First \boxed{9} eggs. So \boxed{x = 18}, over 7 days.",
        "#### 1. Count the eggs\nThere are 9.\n#### 2. Sell them\nThat makes 18.",
        "1. She makes 18.\n2. That is all.",
        "<answer>18</answer>",
        "9 eggs -> 18",
        "36 / 2 = 18\n\nSo, Kylar needs to pay $18 for 16 glasses.",
        "16 - 7 = 9. So 9 eggs cost 18 dollars.",
        "He scored 9+9=<<9+9=18>>18 points in the 40 minutes.",
        "He has 4 + 5 = 9 eggs for a total of 18.",
        "20 minus 2 is 18!",
        "答案是18。",
    ],
    "12345678901234567891": ["12345678901234567891"],
}
UNREAD = [
    *("", "No idea.", "2^3", "2**3", "10³", "5 - 3", "5-3", "5 + 3", "3 x 4", "5 minus 3", "√4", "sqrt(4)", "2π", "3x"),
    *("3:30", "1.2.3", "1/2/2024", "2024-01-05", "1,23", "0,500", "1.234,50", "1, 2, 3", "12 34", "COVID-19", "1/0"),
    *("5 or 6", "5 eggs or maybe 6", "between 3 and 5", "3 to 5", "5 out of 10", "It is not 18.", "x > 5", "±3"),
    *(
        "less than 5",
        "5 squared",
        "3 fifths",
        "2 and a half",
        "The answer is 18 or 20.",
        "The answer is not 18.",
        "18 is wrong",
    ),
    *("She sells 9. The answer is eighteen.", "x - 5", "x + 5", "(1 + 2)/3", "5 + x", "x^2", "2^{10}", "1e9999999"),
    *(
        r"\boxed{\sqrt{2}}",
        r"\boxed{2\pi}",
        r"\boxed{3, 4}",
        r"\boxed{3} or \boxed{4}",
        r"5, so \boxed{x}",
        r"\boxed{5",
    ),
    *(r"\frac{x}{2}", r"\frac{2}{x}", r"0.\overline{3}", r"\boxed{x + 1}", r"\sqrt[3]{8}", r"5 \div 2", r"\boxed{2^x}"),
]


@pytest.mark.parametrize("value", READ)
def test_each_spelling_has_its_value(value):
    assert {text: final_number(text) for text in READ[value]} == dict.fromkeys(READ[value], Fraction(value))


def test_an_expression_a_range_or_a_choice_is_no_number():
    assert {text: found for text in UNREAD if (found := final_number(text)) is not None} == {}


@pytest.mark.parametrize("piece", ["9", "1,", "1 ", "1/", r"\boxed{", "answer is 1 ", "<<", " ", "1 million ", "{"])
def test_a_degenerate_answer_is_read_to_its_end(piece):
    assert final_number(piece * 5000 + ".\nThe answer is 7") == 7
    assert final_number("9" * 5000) is None


@given(st.integers(-(10**15), 10**15), st.sampled_from(["{}", "${}.", r"\boxed{{{}}}", "From 3 we get {} in all."]))
def test_any_amount_is_read_exactly(cents, form):
    text = f"{'-' * (cents < 0)}{abs(cents) // 100:,}.{abs(cents) % 100:02}"
    assert final_number(form.format(text)) == Fraction(cents, 100)
