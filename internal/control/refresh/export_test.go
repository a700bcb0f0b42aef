package refresh

var (
	CheckRedirect = checkRedirect
	LookUp        = lookUp
)
