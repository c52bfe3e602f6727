! Makes three collectives on each rank.
program from_fortran
    implicit none
    include 'mpif.h'
    integer :: me, ranks, status
    double precision :: total(1)

    call MPI_Init(status)
    call MPI_Comm_rank(MPI_COMM_WORLD, me, status)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, status)
    total = me + 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, status)
    if (total(1) /= ranks * (ranks + 1) / 2) error stop 'wrong sum'
    total = me
    call MPI_Bcast(total, 1, MPI_DOUBLE_PRECISION, 1, MPI_COMM_WORLD, status)
    if (total(1) /= 1) error stop 'wrong broadcast'
    call MPI_Barrier(MPI_COMM_WORLD, status)
    if (me == 0) print '(a, i0, a)', 'expected: handled ', 3 * ranks, ' calls, passed on 0'
    call MPI_Finalize(status)
end program
