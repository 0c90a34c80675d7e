#include "fullbore/nn/embedding.h"

#include "fullbore/memory/stream.h"

namespace fullbore::nn {

Tensor embed(const Pass& pass, const Tensor& ids, const Embedding& embedding) {
  Operation operation({}, trains(embedding.table));
  const Tensor& table = embedding.table->weight();
  const Tensor rows = ids.contiguous().flatten();
  at::DimVector sizes(ids.sizes());
  sizes.push_back(table.size(1));
  const Tensor out = pass.empty(sizes, table.scalar_type());
  pass.kernels().gather_rows(table, upload(rows, table.device()), as_rows(out));

  return operation.finish(out, [&pass, embedding, rows](const Tensors& grads) {
    const Tensor trained_rows = rows.masked_fill(rows.eq(embedding.padding_row), -1);
    pass.queue.defer({add_rows, pass.save(trained_rows), pass.save(as_rows(grads[0])), embedding.table});
    return Tensors{};
  });
}

}  // namespace fullbore::nn
