//! Tests that the borrowed codec matches amq-protocol byte for byte, and that it handles malformed
//! input.

use bytes::{Buf, Bytes};
use leveret_wire::{
    amq_protocol::frame::{AMQPContentHeader, AMQPFrame, gen_frame},
    protocol::{AMQPClass, BasicProperties, basic, basic::AMQPMethod as Basic},
    types::{AMQPValue, DecimalValue, FieldTable},
    *,
};
use proptest::{collection, option, prelude::*, test_runner::RngSeed};

fn encode_reference(frame: AMQPFrame) -> Vec<u8> {
    gen_frame(&frame)(Vec::new().into()).unwrap().write
}

fn drain_bytes(mut output: Outgoing) -> Bytes {
    output.copy_to_bytes(output.len())
}

/// Asserts that `encode` writes the same bytes as amq-protocol does for `reference_method`, and
/// that they parse as `parsed`.
fn assert_matches_reference(
    encode: impl FnOnce(&mut Outgoing),
    reference_method: Basic,
    parsed: Method<'_>,
) {
    let mut output = Outgoing::default();
    encode(&mut output);
    let expected = encode_reference(AMQPFrame::Method(7, AMQPClass::Basic(reference_method)));
    assert_eq!(drain_bytes(output), expected);
    let frame = Frame::parse(&expected, 4096).unwrap().unwrap();
    assert_eq!((frame.channel, frame.size()), (7, expected.len()));
    assert_eq!(Method::parse(frame.payload).unwrap(), parsed);
    assert_eq!(Frame::parse(&expected[..expected.len() - 1], 4096), Ok(None));
}

const NAME_PATTERN: &str = "[a-zé.#]{0,100}";

fn generate_table(value: impl Strategy<Value = AMQPValue>) -> impl Strategy<Value = FieldTable> {
    collection::btree_map("[a-c]{0,3}".prop_map(Into::into), value, 0..5).prop_map(FieldTable::from)
}

fn generate_value() -> impl Strategy<Value = AMQPValue> {
    let bytes = || collection::vec(any::<u8>(), 0..20);
    prop_oneof![
        any::<bool>().prop_map(AMQPValue::Boolean),
        any::<i8>().prop_map(AMQPValue::ShortShortInt),
        any::<u8>().prop_map(AMQPValue::ShortShortUInt),
        any::<i16>().prop_map(AMQPValue::ShortInt),
        any::<u16>().prop_map(AMQPValue::ShortUInt),
        any::<i32>().prop_map(AMQPValue::LongInt),
        any::<u32>().prop_map(AMQPValue::LongUInt),
        any::<i64>().prop_map(AMQPValue::LongLongInt),
        any::<u64>().prop_map(AMQPValue::Timestamp),
        (-1e9f32..1e9).prop_map(AMQPValue::Float),
        (-1e9..1e9).prop_map(AMQPValue::Double),
        any::<(u8, u32)>()
            .prop_map(|(scale, value)| AMQPValue::DecimalValue(DecimalValue { scale, value })),
        bytes().prop_map(|bytes| AMQPValue::LongString(bytes.into())),
        bytes().prop_map(|bytes| AMQPValue::ByteArray(bytes.into())),
        Just(AMQPValue::Void),
    ]
    .prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            collection::vec(inner.clone(), 0..4)
                .prop_map(|items| AMQPValue::FieldArray(items.into())),
            generate_table(inner).prop_map(AMQPValue::FieldTable),
        ]
    })
}

prop_compose! {
    fn generate_properties()(
        texts in collection::vec(option::of(NAME_PATTERN), 10),
        numbers in any::<(Option<u8>, Option<u8>, Option<u64>)>(),
        headers in option::of(generate_table(generate_value())),
    ) -> BasicProperties {
        type P = BasicProperties;
        fn set_optional<T>(p: P, set: fn(P, T) -> P, value: Option<T>) -> P {
            value.into_iter().fold(p, set)
        }
        let setters = [
            P::with_content_type, P::with_content_encoding, P::with_correlation_id,
            P::with_reply_to, P::with_expiration, P::with_message_id, P::with_type,
            P::with_user_id, P::with_app_id, P::with_cluster_id,
        ];
        let p = setters.into_iter().zip(texts)
            .fold(P::default(), |p, (set, text)| set_optional(p, set, text.map(Into::into)));
        let p = set_optional(p, P::with_delivery_mode, numbers.0);
        let p = set_optional(p, P::with_priority, numbers.1);
        set_optional(set_optional(p, P::with_timestamp, numbers.2), P::with_headers, headers)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    })]

    #[test]
    fn method_encoding_matches_amq_protocol(exchange_name in NAME_PATTERN, key in NAME_PATTERN, text in NAME_PATTERN, tag: u64, n: u16, a: bool, b: bool) {
        let (exchange, routing_key) = (exchange_name.as_bytes(), key.as_bytes());
        let (exchange_name, key) = (|| exchange_name.as_str().into(), || key.as_str().into());

        let method = Publish { exchange, routing_key, mandatory: a, immediate: b };
        let reference_method = basic::Publish { exchange: exchange_name(), routing_key: key(), mandatory: a, immediate: b };
        assert_matches_reference(|output| output.publish(7, &method).unwrap(), Basic::Publish(reference_method), Method::Publish(method));

        let (delivery_tag, redelivered, consumer_tag) = (tag, a, text.as_bytes());
        let method = Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key };
        let reference_method = basic::Deliver {
            consumer_tag: text.as_str().into(),
            delivery_tag, redelivered, exchange: exchange_name(), routing_key: key(),
        };
        assert_matches_reference(|output| output.deliver(7, &method).unwrap(), Basic::Deliver(reference_method), Method::Deliver(method));

        let message_count = n.into();
        let method = GetOk { delivery_tag, redelivered, exchange, routing_key, message_count };
        let reference_method = basic::GetOk {
            delivery_tag, redelivered, exchange: exchange_name(), routing_key: key(), message_count,
        };
        assert_matches_reference(|output| output.get_ok(7, &method).unwrap(), Basic::GetOk(reference_method), Method::GetOk(method));

        let method = Return { reply_code: n, reply_text: text.as_bytes(), exchange, routing_key };
        let reference_method = basic::Return {
            reply_code: n, reply_text: text.as_str().into(), exchange: exchange_name(), routing_key: key(),
        };
        assert_matches_reference(|output| output.returned(7, &method).unwrap(), Basic::Return(reference_method), Method::Return(method));

        let (multiple, requeue) = (a, b);
        let reference_method = Basic::Ack(basic::Ack { delivery_tag, multiple });
        assert_matches_reference(|output| output.ack(7, tag, a), reference_method, Method::Ack { tag, multiple });
        let reference_method = Basic::Nack(basic::Nack { delivery_tag, multiple, requeue });
        assert_matches_reference(|output| output.nack(7, tag, a, b), reference_method, Method::Nack { tag, multiple, requeue });
        let reference_method = Basic::Reject(basic::Reject { delivery_tag, requeue });
        assert_matches_reference(|output| output.reject(7, tag, b), reference_method, Method::Reject { tag, requeue });
    }

    #[test]
    fn content_encoding_matches_amq_protocol(properties in generate_properties(), size in 0..40_000usize, is_shared: bool) {
        let body: Bytes = (0..size).map(|n| n as u8).collect();
        let buf = PropertiesBuf::try_from(&properties).unwrap();
        let mut output = Outgoing::default();
        let source = if is_shared { Body::Shared(&body) } else { Body::Borrowed(&body) };
        output.content(7, buf.view().as_bytes(), source, 16_384);

        let view = buf.view();
        assert_eq!(view.validate(), Ok(()));
        assert_eq!(view.timestamp(), *properties.timestamp());
        assert_eq!(view.priority(), *properties.priority());
        let app_id = properties.app_id().as_ref().map(|id| id.as_str().into());
        assert_eq!(view.app_id(), app_id);
        let headers = properties.headers().clone().unwrap_or_default();
        assert_eq!(view.headers().to_field_table(), headers);

        let header = AMQPContentHeader { class_id: 60, body_size: size as u64, properties };
        let mut expected = encode_reference(AMQPFrame::Header(7, header));
        for chunk in body.chunks(16_384 - FRAME_OVERHEAD) {
            expected.extend(encode_reference(AMQPFrame::Body(7, chunk.to_vec())));
        }
        assert_eq!(drain_bytes(output), expected);
    }

    #[test]
    fn editing_headers_preserves_the_other_properties(properties in generate_properties(), added in generate_table(generate_value())) {
        let before = PropertiesBuf::try_from(&properties).unwrap();
        let mut after = before.clone();
        let mut expected = before.view().headers().to_field_table().inner().clone();
        for (name, value) in &added {
            after.set_header(name.as_str().as_bytes(), value).unwrap();
            expected.insert(name.clone(), value.clone());
        }
        after.remove_header(b"a");
        expected.remove("a");
        assert_eq!(after.view().headers().iter().count(), expected.len());
        assert_eq!(after.view().headers().to_field_table(), expected.into());
        for property in Property::ALL.into_iter().filter(|p| *p != Property::Headers) {
            assert_eq!(after.view().get(property), before.view().get(property));
        }
    }

    #[test]
    fn malformed_properties_can_be_edited(bytes in collection::vec(any::<u8>(), 0..40)) {
        let mut buf = PropertiesBuf::from(Properties::new(&bytes));
        buf.set(Property::AppId, b"app").unwrap();
        buf.remove(Property::Headers);
        buf.set_header(b"n", 1).unwrap();
        assert_eq!(buf.view().app_id().unwrap(), "app");
        assert_eq!(buf.view().headers().get("n"), Some(Value::I32(1)));
    }
}

#[test]
fn malformed_frames_return_specific_errors() {
    assert_eq!(Frame::parse(b"HTTP/1.1", 4096), Err(DecodeError::FrameType(b'H')));
    assert_eq!(Frame::parse(&[8, 0, 0, 0, 0, 0, 0, 1], 4096), Err(DecodeError::FrameEnd(1)));
    let too_large = DecodeError::FrameTooLarge { size: 4104, max: 4096 };
    assert_eq!(Frame::parse(&[3, 0, 1, 0, 0, 16, 0], 4096), Err(too_large));
}

#[test]
fn nesting_is_limited_in_both_directions() {
    let create_nested_array =
        |levels| (0..levels).fold(AMQPValue::Void, |v, _| AMQPValue::FieldArray(vec![v].into()));
    let mut buf = PropertiesBuf::default();
    assert_eq!(
        buf.set_header(b"deep", create_nested_array(MAX_NESTING)),
        Err(EncodeError::Nesting)
    );
    buf.set_header(b"deep", create_nested_array(MAX_NESTING - 1)).unwrap();
    assert_eq!(buf.view().validate(), Ok(()));

    let mut deeper = PropertiesBuf::default();
    deeper.set_header(b"deeper", buf.view().headers()).unwrap();
    assert_eq!(deeper.view().validate(), Err(DecodeError::Nesting));
}

#[test]
fn header_names_stay_unique_among_thousands_of_headers() {
    let mut properties = PropertiesBuf::persistent();
    for n in (0..5000).chain([0, 70, 4999]) {
        properties.set_header(n.to_string().as_bytes(), n).unwrap();
    }
    assert_eq!(properties.view().headers().iter().count(), 5000);
}
