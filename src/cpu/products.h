// The matrix products. They read panels as they lie, with no packing, and may overwrite the padding
// of their results. An element's rounding depends on its operands and on the CPU alone.
#pragma once

#include "cpu/panel.h"

namespace tercet::cpu {

// c = a b^T, over the columns of a. Beyond them, up to a whole line, a must hold zeros.
void multiply_transposed(Panel a, Panel b, Panel c);

// c += a b
void add_product(Panel a, Panel b, Panel c);

// c[rows[i]] += (a^T b)[i]. Rows may repeat.
void scatter_product(Panel a, Panel b, Panel c, const int* rows);

// c[i, j] += weights[j] max((a b)[i, j], 0), where NaN stays NaN.
void add_rectified_product(Panel a, Panel b, const float* weights, Panel c);

}  // namespace tercet::cpu
