package server

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/berth/berth/api"
)

// Decoding turns two bytes, such as {}, into hundreds. So the entries of a large
// body are counted first, which allocates nothing for them.
const (
	// smallBody is the size up to which a body cannot grow into much.
	smallBody = 4 << 10
	// maxEntries bounds a list or object that has no limit of its own.
	maxEntries = 1 << 15
	// A body may have freeObjects objects, and one more for each bytesPerObject.
	freeObjects, bytesPerObject = 4096, 24
)

// entryLimit returns how many entries the list or object with this key may have.
func entryLimit(key jsontext.Value) int64 {
	if bytes.IndexByte(key, '\\') >= 0 {
		key = key.Clone()
		_ = key.Canonicalize() // the decoder has checked it
	}
	switch string(key) {
	case `"ports"`, `"upstreams"`:
		return api.MaxClaimPorts
	case `"aliases"`:
		return api.MaxAliases
	case `"allow"`, `"forwardTo"`:
		return api.MaxSources
	case `"networks"`, `"from"`:
		return api.MaxNetworks
	case `"claims"`: // a node's report, which only the count of objects bounds
		return 1 << 31
	}
	return maxEntries
}

// checkCounts refuses a body that has more entries than any request may. It
// leaves broken JSON for the decoder to explain.
func checkCounts(data []byte) error {
	if len(data) <= smallBody {
		return nil
	}
	tokens := jsontext.NewDecoder(bytes.NewBuffer(data), jsontext.AllowDuplicateNames(true))
	var limits []int64 // of each open list or object
	next, objects := int64(maxEntries), 0
	for {
		if tokens.PeekKind() == '"' {
			text, err := tokens.ReadValue()
			if err != nil {
				return nil
			}
			next = entryLimit(text)
		} else {
			token, err := tokens.ReadToken()
			if err != nil {
				return nil
			}
			switch token.Kind() {
			case '{':
				objects++
				limits = append(limits, maxEntries)
			case 'n': // it decodes to an empty object
				objects++
			case '[':
				limits = append(limits, next)
			case '}', ']':
				limits = limits[:len(limits)-1]
			}
			next = maxEntries
		}
		if len(limits) == 0 {
			return nil
		}
		if err := checkEntries(tokens, limits[len(limits)-1]); err != nil {
			return err
		}
		if objects > freeObjects+len(data)/bytesPerObject {
			return api.Errorf(api.CodeInvalid, "the body has over %d objects, most of them empty; leave those out", objects-1)
		}
	}
}

// checkEntries checks the list or object that the decoder is in.
func checkEntries(tokens *jsontext.Decoder, limit int64) error {
	kind, entries := tokens.StackIndex(tokens.StackDepth())
	if kind == '{' {
		entries /= 2 // it counts keys and values
	}
	if entries <= limit {
		return nil
	}
	field := fieldOf(tokens.StackPointer().Parent())
	return api.Errorf(api.CodeInvalid, "%s has too many entries; the limit is %d", field, limit).At(field)
}
