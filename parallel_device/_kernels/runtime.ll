; Takes a kernel through its arrays without the GIL, a tile at a time, on several threads.
; On each tile it calls a list of loops, which are NumPy's own or come from llvm.py.
; plans.py fills in these structures, and says what their fields mean.

; tiles, axes, arrays, scratch bytes, rows, columns, tile rows, tile columns,
; counts, strides, fused steps, single steps
%Plan = type { i64, i64, i64, i64, i64, i64, i64, i64, ptr, ptr, ptr, ptr }
; loop, context, data, place, argument count, arguments, strides, next
%Step = type { ptr, ptr, ptr, i64, i64, ptr, ptr, ptr }
; plan, shares, tiles to a claim, free seats, watched flags,
; then the array objects, and then the flags that each instruction has raised.
; Before the job, backwards, lies the count of tiles that have been claimed in each share.
%Job = type { ptr, i64, i64, i64, i64, [0 x ptr] }
; job, threads working on it, threads that have left the board, recalls
%Board = type { ptr, i64, i64, i64 }

declare i32 @fetestexcept(i32)
declare i32 @feclearexcept(i32)
declare i32 @sched_yield()
declare i64 @llvm.umin.i64(i64, i64)

; Post a job, work on it, and return once no thread is left in it.
define void @launch(ptr %board, ptr %job) {
  %posting = cmpxchg ptr %board, ptr null, ptr %job seq_cst seq_cst
  %is_posted = extractvalue { ptr, i1 } %posting, 1
  call void @work(ptr %job, i64 0)
  br i1 %is_posted, label %withdraw, label %done
withdraw:
  ; Until the helpers have left, the board stays taken, but shows no job.
  store atomic ptr %board, ptr %board seq_cst, align 8
  %working.at = getelementptr %Board, ptr %board, i32 0, i32 1
  br label %look
look:
  %working = load atomic i64, ptr %working.at seq_cst, align 8
  %is_empty = icmp eq i64 %working, 0
  br i1 %is_empty, label %free, label %pause
pause:
  call i32 @sched_yield()
  br label %look
free:
  store atomic ptr null, ptr %board seq_cst, align 8
  br label %done
done:
  ret void
}

; Help with the jobs that are posted, until none has come for a while or the count of recalls changes.
define void @serve(ptr %board, i64 %patience, i64 %recalled, i64 %helper) {
start:
  %working.at = getelementptr %Board, ptr %board, i32 0, i32 1
  %left.at = getelementptr %Board, ptr %board, i32 0, i32 2
  %recalled.at = getelementptr %Board, ptr %board, i32 0, i32 3
  br label %look
look:
  %turns = phi i64 [ 0, %start ], [ %turns.next, %pause ]
  %seen = load atomic ptr, ptr %board seq_cst, align 8
  %is_seen = call i1 @is_job(ptr %board, ptr %seen)
  br i1 %is_seen, label %enter, label %pause
enter:
  ; The job may be touched only if it is still posted after this thread has been counted.
  atomicrmw add ptr %working.at, i64 1 seq_cst
  %job = load atomic ptr, ptr %board seq_cst, align 8
  %is_open = call i1 @is_job(ptr %board, ptr %job)
  br i1 %is_open, label %sit, label %leave
sit:
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %seats = atomicrmw sub ptr %seats.at, i64 1 seq_cst
  %has_seat = icmp sgt i64 %seats, 0
  br i1 %has_seat, label %help, label %leave
help:
  %shares.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %shares = load i64, ptr %shares.at
  %helpers = sub i64 %shares, 1
  %before = urem i64 %helper, %helpers
  %own = add i64 %before, 1
  call void @work(ptr %job, i64 %own)
  br label %leave
leave:
  %turns.left = phi i64 [ %turns, %enter ], [ %turns, %sit ], [ 0, %help ]
  atomicrmw sub ptr %working.at, i64 1 seq_cst
  br label %pause
pause:
  %idle = phi i64 [ %turns, %look ], [ %turns.left, %leave ]
  call i32 @sched_yield()
  %turns.next = add i64 %idle, 1
  %is_patient = icmp ult i64 %turns.next, %patience
  %recalled.now = load atomic i64, ptr %recalled.at seq_cst, align 8
  %is_free = icmp eq i64 %recalled.now, %recalled
  %stays = and i1 %is_patient, %is_free
  br i1 %stays, label %look, label %done
done:
  atomicrmw add ptr %left.at, i64 1 seq_cst
  ret void
}

; For a thread of another pool, which passes one argument: the job, and the thread's share.
define void @take_share(ptr %pair) {
  %job = load ptr, ptr %pair
  %own.at = getelementptr i64, ptr %pair, i64 1
  %own = load i64, ptr %own.at
  call void @work(ptr %job, i64 %own)
  ret void
}

define internal i1 @is_job(ptr %board, ptr %posted) {
  %is_taken = icmp ne ptr %posted, null
  %is_shown = icmp ne ptr %posted, %board
  %result = and i1 %is_taken, %is_shown
  ret i1 %result
}

; Claim runs of tiles, and do them, until none is left. A thread begins with its own share, which
; the last pass has left in its cache, and then helps with the others.
define void @work(ptr %job, i64 %own) noinline {
start:
  %plan.at = load ptr, ptr %job
  %plan = load %Plan, ptr %plan.at
  %tiles = extractvalue %Plan %plan, 0
  %arrays = extractvalue %Plan %plan, 2
  %scratch_bytes = extractvalue %Plan %plan, 3
  %fused = extractvalue %Plan %plan, 10
  %single = extractvalue %Plan %plan, 11
  %shares.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %shares = load i64, ptr %shares.at
  %run.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %run = load i64, ptr %run.at
  %scratch = alloca i8, i64 %scratch_bytes, align 64
  %corners = alloca ptr, i64 %arrays
  %lengths = alloca [3 x i64]
  call i32 @feclearexcept(i32 -1)
  br label %share
share:
  %visited = phi i64 [ 0, %start ], [ %visited.next, %exhausted ]
  %turn = add i64 %own, %visited
  %this = urem i64 %turn, %shares
  %low.scaled = mul i64 %this, %tiles
  %low = udiv i64 %low.scaled, %shares
  %high.scaled = add i64 %low.scaled, %tiles
  %high = udiv i64 %high.scaled, %shares
  %back = xor i64 %this, -1
  %claimed.at = getelementptr i64, ptr %job, i64 %back
  br label %claim
claim:
  %claimed = atomicrmw add ptr %claimed.at, i64 %run monotonic
  %first = add i64 %low, %claimed
  %has_work = icmp ult i64 %first, %high
  %past = add i64 %first, %run
  %end = call i64 @llvm.umin.i64(i64 %past, i64 %high)
  br i1 %has_work, label %tile, label %exhausted
exhausted:
  %visited.next = add i64 %visited, 1
  %has_shares = icmp ult i64 %visited.next, %shares
  br i1 %has_shares, label %share, label %done
tile:
  %number = phi i64 [ %first, %claim ], [ %number.next, %advance ]
  %is_suspect = phi i1 [ false, %claim ], [ %had_errors, %advance ]
  call void @locate(ptr %job, i64 %number, ptr %corners, ptr %lengths)
  br i1 %is_suspect, label %slowly, label %quickly
quickly:
  %outcome = call i64 @take_steps(ptr %job, ptr %fused, ptr %corners, ptr %lengths, ptr %scratch)
  %is_unexplained = icmp slt i64 %outcome, 0
  br i1 %is_unexplained, label %slowly, label %advance
slowly:
  %raised = call i64 @take_steps(ptr %job, ptr %single, ptr %corners, ptr %lengths, ptr %scratch)
  %has_errors = icmp ne i64 %raised, 0
  br label %advance
advance:
  %had_errors = phi i1 [ false, %quickly ], [ %has_errors, %slowly ]
  %number.next = add i64 %number, 1
  %goes_on = icmp ult i64 %number.next, %end
  br i1 %goes_on, label %tile, label %claim
done:
  ret void
}

; Find where a tile begins in each array, and its lengths: elements, rows and columns.
define internal void @locate(ptr %job, i64 %tile, ptr %corners, ptr %lengths) {
start:
  %plan.at = load ptr, ptr %job
  %plan = load %Plan, ptr %plan.at
  %axes = extractvalue %Plan %plan, 1
  %arrays = extractvalue %Plan %plan, 2
  %counts = extractvalue %Plan %plan, 8
  %strides = extractvalue %Plan %plan, 9
  %index = alloca [66 x i64]
  br label %divide
divide:
  %axis = phi i64 [ 0, %start ], [ %axis.next, %divide ]
  %rest = phi i64 [ %tile, %start ], [ %quotient, %divide ]
  %count.at = getelementptr i64, ptr %counts, i64 %axis
  %count = load i64, ptr %count.at
  %quotient = udiv i64 %rest, %count
  %remainder = urem i64 %rest, %count
  %index.at = getelementptr i64, ptr %index, i64 %axis
  store i64 %remainder, ptr %index.at
  %axis.next = add i64 %axis, 1
  %has_axes = icmp ult i64 %axis.next, %axes
  br i1 %has_axes, label %divide, label %array
array:
  %number = phi i64 [ 0, %divide ], [ %number.next, %found ]
  %object.at = getelementptr %Job, ptr %job, i32 0, i32 5, i64 %number
  %object = load ptr, ptr %object.at
  %data.at = getelementptr i8, ptr %object, i64 $data_offset
  %data = load ptr, ptr %data.at
  %first_stride = mul i64 %number, %axes
  %own_strides = getelementptr i64, ptr %strides, i64 %first_stride
  br label %move
move:
  %along = phi i64 [ 0, %array ], [ %along.next, %move ]
  %corner = phi ptr [ %data, %array ], [ %corner.next, %move ]
  %position.at = getelementptr i64, ptr %index, i64 %along
  %position = load i64, ptr %position.at
  %stride.at = getelementptr i64, ptr %own_strides, i64 %along
  %stride = load i64, ptr %stride.at
  %offset = mul i64 %position, %stride
  %corner.next = getelementptr i8, ptr %corner, i64 %offset
  %along.next = add i64 %along, 1
  %moves_on = icmp ult i64 %along.next, %axes
  br i1 %moves_on, label %move, label %found
found:
  %corner.at = getelementptr ptr, ptr %corners, i64 %number
  store ptr %corner.next, ptr %corner.at
  %number.next = add i64 %number, 1
  %has_arrays = icmp ult i64 %number.next, %arrays
  br i1 %has_arrays, label %array, label %measure
measure:
  %all_rows = extractvalue %Plan %plan, 4
  %all_columns = extractvalue %Plan %plan, 5
  %tile_rows = extractvalue %Plan %plan, 6
  %tile_columns = extractvalue %Plan %plan, 7
  %row_index = getelementptr i64, ptr %index, i64 1
  %rows = call i64 @length(ptr %row_index, i64 %tile_rows, i64 %all_rows)
  %columns = call i64 @length(ptr %index, i64 %tile_columns, i64 %all_columns)
  %elements = mul i64 %rows, %columns
  %rows.at = getelementptr i64, ptr %lengths, i64 1
  %columns.at = getelementptr i64, ptr %lengths, i64 2
  store i64 %elements, ptr %lengths
  store i64 %rows, ptr %rows.at
  store i64 %columns, ptr %columns.at
  ret void
}

; The last tile along an axis may be short.
define internal i64 @length(ptr %position.at, i64 %usual, i64 %whole) {
  %position = load i64, ptr %position.at
  %before = mul i64 %position, %usual
  %left = sub i64 %whole, %before
  %result = call i64 @llvm.umin.i64(i64 %usual, i64 %left)
  ret i64 %result
}

; Call each step's loop on one tile, and return the flags that they raised. If a loop of several
; instructions raises one, return -1 at once: the inputs are intact, and single steps can say which.
define internal i64 @take_steps(ptr %job, ptr %first, ptr %corners, ptr %lengths, ptr %scratch) noinline {
start:
  %plan.at = load ptr, ptr %job
  %plan = load %Plan, ptr %plan.at
  %arrays = extractvalue %Plan %plan, 2
  %watched.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %watched = load i32, ptr %watched.at
  %raised_by = getelementptr %Job, ptr %job, i32 0, i32 5, i64 %arrays
  %pointers = alloca [$most_arguments x ptr]
  br label %begin
begin:
  %step.at = phi ptr [ %first, %start ], [ %next, %end ]
  %all_flags = phi i64 [ 0, %start ], [ %all_flags.next, %end ]
  %step = load %Step, ptr %step.at
  %loop = extractvalue %Step %step, 0
  %context = extractvalue %Step %step, 1
  %data = extractvalue %Step %step, 2
  %place = extractvalue %Step %step, 3
  %count = extractvalue %Step %step, 4
  %arguments = extractvalue %Step %step, 5
  %strides = extractvalue %Step %step, 6
  %next = extractvalue %Step %step, 7
  br label %argument
argument:
  ; It is the number of an array or, with its bits inverted, an offset into the scratch.
  %number = phi i64 [ 0, %begin ], [ %number.next, %argument ]
  %source.at = getelementptr i64, ptr %arguments, i64 %number
  %source = load i64, ptr %source.at
  %is_buffer = icmp slt i64 %source, 0
  %offset = xor i64 %source, -1
  %buffer = getelementptr i8, ptr %scratch, i64 %offset
  %array = select i1 %is_buffer, i64 0, i64 %source
  %corner.at = getelementptr ptr, ptr %corners, i64 %array
  %corner = load ptr, ptr %corner.at
  %pointer = select i1 %is_buffer, ptr %buffer, ptr %corner
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %number
  store ptr %pointer, ptr %pointer.at
  %number.next = add i64 %number, 1
  %has_more = icmp ult i64 %number.next, %count
  br i1 %has_more, label %argument, label %call
call:
  call i32 %loop(ptr %context, ptr %pointers, ptr %lengths, ptr %strides, ptr %data)
  %flags.short = call i32 @fetestexcept(i32 %watched)
  %flags = zext i32 %flags.short to i64
  %is_clean = icmp eq i64 %flags, 0
  br i1 %is_clean, label %end, label %clear
clear:
  call i32 @feclearexcept(i32 -1)
  %is_fused = icmp slt i64 %place, 0
  br i1 %is_fused, label %give_up, label %note
note:
  %raised.at = getelementptr i64, ptr %raised_by, i64 %place
  atomicrmw or ptr %raised.at, i64 %flags monotonic
  br label %end
end:
  %all_flags.next = or i64 %all_flags, %flags
  %is_last = icmp eq ptr %next, null
  br i1 %is_last, label %done, label %begin
give_up:
  ret i64 -1
done:
  ret i64 %all_flags.next
}

; A loop that copies a tile. Its strides are the source's and the target's from column to column,
; the same from row to row, and last the size of an element.
define i32 @copy(ptr %context, ptr %pointers, ptr %lengths.at, ptr %strides.at, ptr %data) {
start:
  %ends = load [2 x ptr], ptr %pointers
  %lengths = load [3 x i64], ptr %lengths.at
  %strides = load [5 x i64], ptr %strides.at
  %source = extractvalue [2 x ptr] %ends, 0
  %target = extractvalue [2 x ptr] %ends, 1
  %rows = extractvalue [3 x i64] %lengths, 1
  %columns = extractvalue [3 x i64] %lengths, 2
  %from_step = extractvalue [5 x i64] %strides, 0
  %to_step = extractvalue [5 x i64] %strides, 1
  %from_row = extractvalue [5 x i64] %strides, 2
  %to_row = extractvalue [5 x i64] %strides, 3
  %size = extractvalue [5 x i64] %strides, 4
  %row_bytes = mul i64 %columns, %size
  %from_packed = icmp eq i64 %from_step, %size
  %to_packed = icmp eq i64 %to_step, %size
  %is_packed = and i1 %from_packed, %to_packed
  %way = select i1 %is_packed, i64 0, i64 %size
  br label %row
row:
  %number = phi i64 [ 0, %start ], [ %number.next, %advance ]
  %from = phi ptr [ %source, %start ], [ %from.next, %advance ]
  %to = phi ptr [ %target, %start ], [ %to.next, %advance ]
  switch i64 %way, label %any [ i64 0, label %whole  i64 1, label %one  i64 4, label %four  i64 8, label %eight ]
whole:
  call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %row_bytes, i1 false)
  br label %advance
one:
  call void @copy_row(ptr %from, i64 %from_step, ptr %to, i64 %to_step, i64 %columns, i64 1)
  br label %advance
four:
  call void @copy_row(ptr %from, i64 %from_step, ptr %to, i64 %to_step, i64 %columns, i64 4)
  br label %advance
eight:
  call void @copy_row(ptr %from, i64 %from_step, ptr %to, i64 %to_step, i64 %columns, i64 8)
  br label %advance
any:
  call void @copy_row(ptr %from, i64 %from_step, ptr %to, i64 %to_step, i64 %columns, i64 %size)
  br label %advance
advance:
  %from.next = getelementptr i8, ptr %from, i64 %from_row
  %to.next = getelementptr i8, ptr %to, i64 %to_row
  %number.next = add i64 %number, 1
  %has_rows = icmp ult i64 %number.next, %rows
  br i1 %has_rows, label %row, label %done
done:
  ret i32 0
}

define internal void @copy_row(ptr %source, i64 %from_step, ptr %target, i64 %to_step, i64 %count, i64 %size) alwaysinline {
start:
  br label %element
element:
  %number = phi i64 [ 0, %start ], [ %number.next, %element ]
  %from = phi ptr [ %source, %start ], [ %from.next, %element ]
  %to = phi ptr [ %target, %start ], [ %to.next, %element ]
  call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 false)
  %from.next = getelementptr i8, ptr %from, i64 %from_step
  %to.next = getelementptr i8, ptr %to, i64 %to_step
  %number.next = add i64 %number, 1
  %has_more = icmp ult i64 %number.next, %count
  br i1 %has_more, label %element, label %done
done:
  ret void
}

declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
