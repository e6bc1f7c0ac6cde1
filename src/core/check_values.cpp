// The checks that read tensors: always on a CPU, and on request on a GPU.
#include <algorithm>

#include "core/checker.h"
#include "core/device.h"

namespace tercet {
namespace {

// int32 rows that the host can read, copied there if they live on a GPU.
class HostRows {
 public:
  HostRows(const Checker& check, const Rows& rows, Tokens tokens, int64_t width) : rows_(rows) {
    if (!rows || check.device().kind == Device::Kind::kCpu) return;
    copy_.resize((tokens.batch - 1) * rows.batch_stride + (tokens.length - 1) * rows.row_stride +
                 width);
    gpu::copy_to_host(copy_.data(), rows.data, copy_.size() * sizeof(int32_t),
                      check.options().stream);
    rows_.data = copy_.data();
  }

  const int32_t* operator[](Token token) const { return rows_.at<const int32_t>(token); }

 private:
  Rows rows_;
  std::vector<int32_t> copy_;
};

std::string at_query(Token query, Tokens queries) {
  return " at query " + std::to_string(query.row) +
         (queries.batch > 1 ? " of batch row " + std::to_string(query.batch) : "");
}

}  // namespace

void Checker::also_check(std::function<void(const Checker&)> check) {
  own_checks_.push_back(std::move(check));
}

std::vector<int32_t> Checker::read(const Rows& rows, Tokens tokens, int width) const {
  std::vector<int32_t> values;
  if (tokens.count() == 0 || width == 0) return values;
  const HostRows host(*this, rows, tokens, width);
  for (int index = 0; index < tokens.count(); ++index) {
    values.insert(values.end(), host[tokens[index]], host[tokens[index]] + width);
  }
  return values;
}

void Checker::check_values() const {
  for (const NamedOffsets& named : offsets_) check_values(named);
  if (queries_.count() != 0) {
    for (const NamedSelection& named : selections_) check_values(named);
  }
  for (const auto& check : own_checks_) check(*this);
}

void Checker::check_values(const NamedOffsets& named) const {
  const int64_t count = named.view.shape[0];
  const HostRows host(*this, Rows{named.view.data}, {1, 1}, count);
  const int32_t* offsets = host[{0, 0}];
  for (int64_t i = 0; i < count; ++i) {
    const bool in_order = i == 0 ? offsets[0] == 0 : offsets[i] >= offsets[i - 1];
    if (!in_order || offsets[i] > named.limit) {
      fail(named.name, "start at 0 and rise to at most " + std::to_string(named.limit),
           std::to_string(offsets[i]) + " at position " + std::to_string(i));
    }
  }
}

void Checker::check_values(const NamedSelection& named) const {
  const Selection& selection = named.selection;
  const int keys = selection.keys;
  const HostRows starts(*this, selection.start, queries_, 1);
  const HostRows ends(*this, selection.end, queries_, 1);
  const HostRows lists(*this, selection.indices, queries_, selection.slots);
  for (int index = 0; index < queries_.count(); ++index) {
    const Token query = queries_[index];
    const int start = selection.start ? *starts[query] : 0;
    const int end = selection.end ? *ends[query] : keys;
    if (start < 0 || start > end || end > keys) {
      fail(named.prefix + "ranges", "satisfy 0 <= start <= end <= " + std::to_string(keys),
           std::string("[") + std::to_string(start) + ", " + std::to_string(end) + ")" +
               at_query(query, queries_));
    }
    if (!selection.indices || start == end) continue;  // padding may hold anything
    const int32_t* list = lists[query];
    const int32_t* bad = std::find_if(list, list + selection.slots,
                                      [keys](int32_t key) { return key < -1 || key >= keys; });
    if (bad != list + selection.slots) {
      fail(named.prefix + "indices", "be from -1 to " + std::to_string(keys - 1),
           std::to_string(*bad) + at_query(query, queries_));
    }
  }
}

}  // namespace tercet
