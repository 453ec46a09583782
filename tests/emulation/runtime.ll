; What a kernel needs around it on either architecture: its caller, and the few functions of the C library that it uses.

declare i64 @kernel(i64, i64, i64, i64)

; The memory starts with the job, whose first word is the address of its item count.
define void @run_job() {
  %items_address = load ptr, ptr inttoptr (i64 u0x1000000 to ptr)
  %narrow_items = load i32, ptr %items_address
  %items = sext i32 %narrow_items to i64
  call i64 @kernel(i64 u0x1000000, i64 0, i64 %items, i64 0)
  ret void
}

define i32 @madvise(i64 %address, i64 %size, i32 %advice) {
  ret i32 0
}

define ptr @memset(ptr %target, i32 %value, i64 %size) {
entry:
  %byte = trunc i32 %value to i8
  br label %test
test:
  %index = phi i64 [0, %entry], [%next, %step]
  %is_done = icmp eq i64 %index, %size
  br i1 %is_done, label %done, label %step
step:
  %to = getelementptr i8, ptr %target, i64 %index
  store volatile i8 %byte, ptr %to
  %next = add i64 %index, 1
  br label %test
done:
  ret ptr %target
}

define ptr @memcpy(ptr %target, ptr %source, i64 %size) {
entry:
  br label %test
test:
  %index = phi i64 [0, %entry], [%next, %step]
  %is_done = icmp eq i64 %index, %size
  br i1 %is_done, label %done, label %step
step:
  %from = getelementptr i8, ptr %source, i64 %index
  %to = getelementptr i8, ptr %target, i64 %index
  %byte = load volatile i8, ptr %from
  store volatile i8 %byte, ptr %to
  %next = add i64 %index, 1
  br label %test
done:
  ret ptr %target
}
