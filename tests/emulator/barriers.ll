; Barriers for part of a block, which neither Triton nor Gluon can ask for. The LLVM inside Triton can:
; it chooses each instruction and the order of its operands. Both kernels run as one block of 128 threads.

@cells = internal addrspace(3) global [64 x i32] undef, align 4

; Warp 0 copies x to shared memory, and announces it on barriers 1 and 2 without waiting at either.
; Warps 1 and 2 wait at them in the other order, and write x reversed. Warp 3 takes no part.
define ptx_kernel void @hand_over(ptr addrspace(1) %x, ptr addrspace(1) %y) {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %warp = lshr i32 %thread, 5
  switch i32 %warp, label %consume [i32 0, label %produce  i32 3, label %done]
produce:
  %from = getelementptr <2 x i32>, ptr addrspace(1) %x, i32 %thread
  %to = getelementptr <2 x i32>, ptr addrspace(3) @cells, i32 %thread
  %pair = load <2 x i32>, ptr addrspace(1) %from, align 4
  store <2 x i32> %pair, ptr addrspace(3) %to, align 4
  call void @llvm.nvvm.barrier.cta.arrive.aligned.count(i32 1, i32 96)
  call void @llvm.nvvm.barrier.cta.arrive.aligned.count(i32 2, i32 96)
  br label %done
consume:
  call void @llvm.nvvm.barrier.cta.sync.aligned.count(i32 2, i32 96)
  call void @llvm.nvvm.barrier.cta.sync.aligned.count(i32 1, i32 96)
  %place = sub i32 %thread, 32
  %mirrored = sub i32 63, %place
  %cell = getelementptr i32, ptr addrspace(3) @cells, i32 %mirrored
  %result = getelementptr i32, ptr addrspace(1) %y, i32 %place
  %value = load i32, ptr addrspace(3) %cell
  store i32 %value, ptr addrspace(1) %result
  br label %done
done:
  ret void
}

; Each half of the block votes on a barrier of its own. A thread writes its half's count, any and all.
define ptx_kernel void @vote_by_halves(ptr addrspace(1) %votes, ptr addrspace(1) %y) {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %half = lshr i32 %thread, 6
  %barrier = add i32 %half, 1
  %from = getelementptr i32, ptr addrspace(1) %votes, i32 %thread
  %vote = load i32, ptr addrspace(1) %from
  %aye = icmp ne i32 %vote, 0
  %count = call i32 @llvm.nvvm.barrier.cta.red.popc.aligned.count(i32 %barrier, i32 64, i1 %aye)
  %any = call i1 @llvm.nvvm.barrier.cta.red.or.aligned.count(i32 %barrier, i32 64, i1 %aye)
  %all = call i1 @llvm.nvvm.barrier.cta.red.and.aligned.count(i32 %barrier, i32 64, i1 %aye)
  %any_word = zext i1 %any to i32
  %all_word = zext i1 %all to i32
  %to_count = getelementptr [3 x i32], ptr addrspace(1) %y, i32 %thread, i32 0
  %to_any = getelementptr [3 x i32], ptr addrspace(1) %y, i32 %thread, i32 1
  %to_all = getelementptr [3 x i32], ptr addrspace(1) %y, i32 %thread, i32 2
  store i32 %count, ptr addrspace(1) %to_count
  store i32 %any_word, ptr addrspace(1) %to_any
  store i32 %all_word, ptr addrspace(1) %to_all
  ret void
}
