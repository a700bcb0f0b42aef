package server

import (
	"bytes"
	"encoding"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"reflect"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/berth/berth/api"
)

// replyOptions keep a reply valid even if it quotes a caller's broken text.
func replyOptions() json.Options { return jsontext.AllowInvalidUTF8(true) }

// readJSON reads a body strictly: a misspelt or repeated key is refused, since
// ignoring it could open a port to the wrong people.
func readJSON(c *call, into any, limit int64) error {
	tooLarge := func() error {
		if limit < 1<<20 {
			return api.Errorf(api.CodeTooLarge, "the request is larger than the limit of %d KiB", limit>>10)
		}
		return api.Errorf(api.CodeTooLarge, "the request is larger than the limit of %d MiB", limit>>20)
	}
	if c.r.ContentLength > limit {
		return tooLarge()
	}
	body, err := readBody(c, limit)
	if err != nil {
		if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
			return tooLarge()
		}
		return api.Errorf(api.CodeInvalid, "reading the request: %v", err)
	}
	data := bytes.TrimPrefix(body, []byte("\ufeff")) // RFC 8259 allows a byte order mark, and Windows tools write one
	if len(bytes.TrimSpace(data)) == 0 {
		return api.Errorf(api.CodeInvalid, "the request has no body; send a JSON object")
	}
	if err := checkCounts(data); err != nil {
		return err
	}
	if err := json.Unmarshal(data, into, json.RejectUnknownMembers(true)); err != nil {
		return explainJSON(err)
	}
	return nil
}

// readBody believes a small Content-Length. A large one gets its memory only as
// the bytes arrive.
func readBody(c *call, limit int64) ([]byte, error) {
	if size := c.r.ContentLength; size >= 0 && size <= 64<<10 {
		body := make([]byte, size)
		_, err := io.ReadFull(c.r.Body, body)
		return body, err
	}
	return io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, limit))
}

func explainJSON(err error) error {
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return api.Errorf(api.CodeInvalid, "the body is not valid JSON at byte %d: %v", syntax.ByteOffset, syntax.Err).At(fieldOf(syntax.JSONPointer))
	}
	semantic, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return api.Errorf(api.CodeInvalid, "the body cannot be read: %v", err)
	}
	field := fieldOf(semantic.JSONPointer)
	cause := "must be " + expected(semantic.GoType)
	if inner, ok := errors.AsType[*api.Error](err); ok {
		cause = "is wrong: " + inner.Detail
	} else if errors.Is(err, json.ErrUnknownName) {
		cause = "is not a known field; the fields there are " + strings.Join(jsonNames(semantic.GoType), ", ")
	}
	if field == "" {
		return api.Errorf(api.CodeInvalid, "the body %s", cause)
	}
	return api.Errorf(api.CodeInvalid, "%s %s", field, cause).At(field)
}

// fieldOf turns "/ports/0/name" into "ports[0].name".
func fieldOf(pointer jsontext.Pointer) string {
	var field strings.Builder
	for token := range pointer.Tokens() {
		if _, err := strconv.Atoi(token); err == nil {
			fmt.Fprintf(&field, "[%s]", token)
		} else {
			fmt.Fprintf(&field, ".%.64s", token)
		}
	}
	return strings.TrimPrefix(field.String(), ".")
}

func expected(t reflect.Type) string {
	switch {
	case t == nil:
		return "of another type"
	case t == reflect.TypeFor[netip.Addr]():
		return `an IP address, such as "10.0.0.5"`
	case t == reflect.TypeFor[netip.Prefix]():
		return `a CIDR, such as "10.0.0.0/8"`
	case t == reflect.TypeFor[api.Duration]():
		return `a duration, such as "30s"`
	case t.Kind() == reflect.String || reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return "a string"
	case t.Kind() == reflect.Bool:
		return "true or false"
	case t.Kind() == reflect.Slice || t == reflect.TypeFor[api.NetworkSet]():
		return "a list"
	case t.Kind() == reflect.Struct || t.Kind() == reflect.Map:
		return "an object"
	}
	return "a whole number"
}

func jsonNames(t reflect.Type) (names []string) {
	if t == nil || t.Kind() != reflect.Struct {
		return nil
	}
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		names = append(names, name)
	}
	return names
}
