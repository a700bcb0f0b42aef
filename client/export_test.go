package client

// IsUsual reports whether the bytes are a reply that needs no general parser.
func IsUsual(data []byte) bool {
	_, ok := usualReply(data)
	return ok
}
