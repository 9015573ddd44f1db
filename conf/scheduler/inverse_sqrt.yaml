# After the warm-up, the rate falls with the square root of the step, as NeMo's InverseSquareRootAnnealing does.
name: inverse_sqrt
