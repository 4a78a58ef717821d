{  // @title@
  @name@_parameter parameters[] = {
@arguments@
  };
  status = @name@_launch(context, @kernel@, @blocks@, @spread@, parameters, @count@);
  if (status.code) return status;
}
