// The matrix products and the steps between them. They read panels as they lie, with no packing,
// and may overwrite the padding of their results. An element's rounding depends on its operands and
// on the CPU alone.
#pragma once

#include "cpu/panel.h"

namespace tercet::cpu {

// The floats in a vector of the products on this CPU.
int vector_lanes();

// c = a b^T, over the columns of a. Beyond them, up to a whole line, a must hold zeros.
void multiply_transposed(Panel a, RowList b, Panel c);

// c = a b
void multiply(RowList a, Panel b, Panel c);

// c += a b
void add_product(Panel a, RowList b, Panel c);

// c[rows[i]] += (a^T b)[i]. Rows may repeat.
void scatter_product(Panel a, Panel b, Panel c, const int* rows);

// c[j] += the sum over i of weights[i] max((a b)[i, j], 0), where NaN stays NaN.
void add_rectified_rows(Panel a, Panel b, const float* weights, float* c);

// s[i, j] = exp(scale s[i, j] - shifts[i]), to about an ulp. Subnormal results may become zero.
void exponentiate(Panel s, float scale, const float* shifts);

// to = from^T
void transpose(Panel from, Panel to);

}  // namespace tercet::cpu
