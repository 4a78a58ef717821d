{  // @title@
  @name@_parameter parameters[] = {
@arguments@
  };
  status = @name@_@function@(context, @kernel@, @grid@, parameters, @count@);
  if (status.code) return status;
}
