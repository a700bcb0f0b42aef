package wire

import (
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/berth/berth/api"
)

func appendClaim(c *api.Claim) ([]byte, error) {
	members := claimMembers(c)
	return appendObject(make([]byte, 0, 256+112*len(c.Ports)), members[:])
}

func appendObject(b []byte, members []member) (_ []byte, err error) {
	b = append(b, '{')
	start := len(b)
	for _, m := range members {
		if m.omit {
			continue
		}
		if len(b) > start {
			b = append(b, ',')
		}
		b = append(append(append(b, '"'), m.name...), `":`...)
		if b, err = appendValue(b, m.value); err != nil {
			return nil, err
		}
	}
	return append(b, '}'), nil
}

func appendValue(b []byte, value any) ([]byte, error) {
	switch v := value.(type) {
	case *string:
		return jsontext.AppendQuote(b, *v)
	case *int:
		return strconv.AppendInt(b, int64(*v), 10), nil
	case **bool:
		return strconv.AppendBool(b, **v), nil
	case *time.Time:
		b, err := v.AppendText(append(b, '"'))
		return append(b, '"'), err
	case *[]api.Port:
		return appendPorts(b, *v)
	}
	data, err := json.Marshal(value)
	return append(b, data...), err
}

func appendPorts(b []byte, ports []api.Port) (_ []byte, err error) {
	b = append(b, '[')
	for i := range ports {
		if i > 0 {
			b = append(b, ',')
		}
		members := portMembers(&ports[i])
		if b, err = appendObject(b, members[:]); err != nil {
			return nil, err
		}
	}
	return append(b, ']'), nil
}
