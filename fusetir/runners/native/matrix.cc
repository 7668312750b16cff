// Matrix instructions and asynchronous copies, with the fragment layouts of the PTX manual.
#include "matrix.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

namespace runner {
namespace {

constexpr int most_threads = 1024;
Pointer<char> last_converted;

int thread() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

// Waits until each lane of the warp has brought its part, and has one of them do `work` on all 32.
// That takes one switch between lanes, which costs more than a lane's arithmetic.
template <class Part, class Work> void as_a_warp(Part& mine, Work work) {
  static Part* parts[most_threads];
  int self = thread(), first = self - lane();
  if (first + 32u > blockDim.x * blockDim.y * blockDim.z) __builtin_trap();
  parts[self] = &mine;
  exchange(~0u, 0, lane(), 0);
  if (!parts[self]) return;
  work(parts + first);
  std::fill_n(parts + first, 32, nullptr);
}

template <class T> T* in_shared_memory(unsigned address) {
  if (address != (unsigned)(unsigned long)last_converted.at) __builtin_trap();
  return last_converted.checked<T>(last_converted.at, last_converted.line);
}

struct Copy {
  void* target;
  int size;
  Chunk contents;
};
std::vector<Copy> uncommitted[most_threads];
std::deque<std::vector<Copy>> batches[most_threads];

}  // namespace

unsigned long shared_address(Pointer<char> pointer) {
  return (unsigned long)(last_converted = pointer).at;
}

// A copy lands as late as it may, and spoils its target as early, so a missing wait or barrier shows.
template <int Size> void start_copy(unsigned address, const Piece<Size>* source) {
  Copy copy = {in_shared_memory<Piece<Size>>(address), Size, {}};
  if (source) memcpy(&copy.contents, source, Size);
  memset(copy.target, poison, Size);
  uncommitted[thread()].push_back(copy);
}
template void start_copy(unsigned, const Piece<4>*);
template void start_copy(unsigned, const Piece<8>*);
template void start_copy(unsigned, const Piece<16>*);

void commit_copies() { batches[thread()].emplace_back().swap(uncommitted[thread()]); }

void wait_for_copies(int pending) {
  for (auto& mine = batches[thread()]; (int)mine.size() > pending; mine.pop_front())
    for (const Copy& copy : mine.front()) memcpy(copy.target, &copy.contents, copy.size);
}

// Lane l gives row l % 8 of matrix l / 8, and gets elements l % 4 * 2 and the next of row l / 4.
void load_matrices(unsigned* registers, unsigned address, bool transposed) {
  struct Request {
    const Chunk* row;
    unsigned* registers;
  } mine = {in_shared_memory<Chunk>(address), registers};
  as_a_warp(mine, [&](Request** lanes) {
    for (int m = 0; m < 4; m++) {
      auto at = [&](int r, int c) -> unsigned {
        return transposed ? lanes[m * 8 + c]->row->halves[r] : lanes[m * 8 + r]->row->halves[c];
      };
      for (int l = 0; l < 32; l++)
        lanes[l]->registers[m] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
    }
  });
}

// Each register has the next few terms of a row or a column. Lane l has those at l % 4 of the four
// in a half of the depth, for row or column l / 4; and of the totals, columns l % 4 * 2 and the next.
template <class Left, class Right, class Total> void multiply(Fragments<Total>& mine) {
  as_a_warp(mine, [](Fragments<Total>** lanes) {
    constexpr int packed = 32 / Left::bits, depth = 8 * packed;
    Total a[16][depth], b[depth][8], c[16][8];
    for (int l = 0; l < 32; l++) {
      const Fragments<Total>& its = *lanes[l];
      int group = l / 4;
      for (int n = 0; n < packed; n++) {
        int k = l % 4 * packed + n, shift = n * Left::bits;
        for (int r = 0; r < 4; r++) a[group + r % 2 * 8][k + r / 2 * depth / 2] = Left::first(its.left[r] >> shift);
        for (int r = 0; r < 2; r++) b[k + r * depth / 2][group] = Right::first(its.right[r] >> shift);
      }
      for (int t = 0; t < 4; t++) c[group + t / 2 * 8][l % 4 * 2 + t % 2] = its.totals[t];
    }
    for (int row = 0; row < 16; row++)
      for (int k = 0; k < depth; k++)
        for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
    for (int l = 0; l < 32; l++)
      for (int t = 0; t < 4; t++) lanes[l]->totals[t] = c[l / 4 + t / 2 * 8][l % 4 * 2 + t % 2];
  });
}
template void multiply<F16, F16>(Fragments<float>&);
template void multiply<Bf16, Bf16>(Fragments<float>&);
template void multiply<Tf32Operand, Tf32Operand>(Fragments<float>&);
template void multiply<S8, S8>(Fragments<unsigned>&);
template void multiply<S8, U8>(Fragments<unsigned>&);
template void multiply<U8, S8>(Fragments<unsigned>&);
template void multiply<U8, U8>(Fragments<unsigned>&);

}  // namespace runner
