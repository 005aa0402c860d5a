/* Reads the I2C, ADC and custom sensors in their own task, so that none can block a control step.
 * On a stalled bus, the SDK's I2C driver waits for at least one second, whatever its timeout. */
#include "ports/esp32/rig/acquisition.h"

#include "freertos/FreeRTOS.h"
#include "freertos/task.h"

#include "driver/adc.h"
#include "driver/i2c.h"
#include "esp_attr.h"

#include "core/board.h"
#include "ports/esp32/rig/hooks.h"
#include "rig/sensors.h"

#if SENSOR_COUNT

#define ACQUISITION_CORE 0
#define STACK_BYTES 8192
#define I2C_CLOCK_HZ 400000
#define I2C_TIMEOUT pdMS_TO_TICKS(10)
/* Covers power-up, the MPU6050's reset, and the start of its gyro. */
#define STARTUP_DELAY pdMS_TO_TICKS(100)

enum { MPU6050_SMPLRT_DIV = 0x19, MPU6050_INT_ENABLE = 0x38, MPU6050_PWR_MGMT_1 = 0x6B };
enum { MPU6050_DEVICE_RESET = 0x80, MPU6050_CLOCK_FROM_GYRO_X = 0x01, MPU6050_DATA_RDY_EN = 0x01 };
enum { AS5600_CONF = 0x07 };
/* SF, FTH and WD in CONF's first byte, and PM in its second. */
enum { AS5600_FILTER_AND_WATCHDOG_MASK = 0x3F, AS5600_POWER_MODE_MASK = 0x03 };
enum { AS5600_FASTEST_FILTER = 0x03 };

static TaskHandle_t task;
static bool is_configured[SENSOR_COUNT];
/* Under board_lock. */
static int32_t latest_registers[REGISTER_COUNT];
static bool has_new_registers;

static bool read_registers(const SensorConfig *sensor, uint8_t first, void *bytes, size_t count) {
    return i2c_master_write_read_device(sensor->bus, sensor->address, &first, 1, bytes, count,
                                        I2C_TIMEOUT) == ESP_OK;
}

static bool write_register(const SensorConfig *sensor, uint8_t address, uint8_t value) {
    const uint8_t bytes[] = {address, value};
    return i2c_master_write_to_device(sensor->bus, sensor->address, bytes, sizeof bytes,
                                      I2C_TIMEOUT) == ESP_OK;
}

/* The settings are read back, since a wrong range would scale every measurement. */
static bool configure_mpu6050(const SensorConfig *sensor) {
    if (!write_register(sensor, MPU6050_PWR_MGMT_1, MPU6050_DEVICE_RESET)) return false;
    vTaskDelay(STARTUP_DELAY);
    if (!write_register(sensor, MPU6050_PWR_MGMT_1, MPU6050_CLOCK_FROM_GYRO_X)) return false;
    vTaskDelay(STARTUP_DELAY);
    uint8_t actual[sizeof sensor->settings];
    for (size_t i = 0; i < sizeof actual; i++) {
        if (!write_register(sensor, MPU6050_SMPLRT_DIV + i, sensor->settings[i])) return false;
    }
    if (!write_register(sensor, MPU6050_INT_ENABLE, MPU6050_DATA_RDY_EN)) return false;
    vTaskDelay(STARTUP_DELAY);
    return read_registers(sensor, MPU6050_SMPLRT_DIV, actual, sizeof actual) &&
           !__builtin_memcmp(actual, sensor->settings, sizeof actual);
}

/* CONF's other bits may hold factory settings, so they are kept. Nothing is burned. */
static bool configure_as5600(const SensorConfig *sensor) {
    uint8_t conf[2];
    return read_registers(sensor, AS5600_CONF, conf, sizeof conf) &&
           write_register(sensor, AS5600_CONF,
                          (conf[0] & ~AS5600_FILTER_AND_WATCHDOG_MASK) | AS5600_FASTEST_FILTER) &&
           write_register(sensor, AS5600_CONF + 1, conf[1] & ~AS5600_POWER_MODE_MASK);
}

static bool configure_sensor(const SensorConfig *sensor) {
    if (sensor->kind == SENSOR_KIND_MPU6050) return configure_mpu6050(sensor);
    return sensor->kind != SENSOR_KIND_AS5600 || configure_as5600(sensor);
}

/* An I2C sensor that failed may have lost power, and its settings with it. */
static void configure_sensors(void) {
    for (int s = 0; s < SENSOR_COUNT; s++) {
        if (!is_configured[s]) is_configured[s] = configure_sensor(&rig.sensors[s]);
    }
}

static bool read_sensor(const SensorConfig *sensor, int32_t *data) {
    switch (sensor->kind) {
    case SENSOR_KIND_MPU6050:
        return read_registers(sensor, MPU6050_BURST_REGISTER, data, MPU6050_BURST_BYTES) &&
               *(const uint8_t *)data & MPU6050_DATA_READY;
    case SENSOR_KIND_AS5600:
        return read_registers(sensor, AS5600_BURST_REGISTER, data, AS5600_BURST_BYTES);
    case SENSOR_KIND_ADC: return (*data = adc1_get_raw((adc1_channel_t)sensor->address)) >= 0;
#if HAS_CUSTOM_SENSOR
    case SENSOR_KIND_CUSTOM: return hook_read_sensor(sensor->address, data);
#endif
    default: return false;
    }
}

static void run_acquisition_task(void *unused) {
    (void)unused;
    for (;;) {
        ulTaskNotifyTake(pdTRUE, portMAX_DELAY);
        int32_t registers[REGISTER_COUNT] = {0};
        for (int s = 0; s < SENSOR_COUNT; s++) {
            int32_t *words = registers + rig.sensors[s].register_index;
            is_configured[s] =
                is_configured[s] && read_sensor(&rig.sensors[s], words + SENSOR_DATA_WORD);
            words[SENSOR_STATUS_WORD] = !is_configured[s];
        }
        board_lock();
        __builtin_memcpy(latest_registers, registers, sizeof registers);
        has_new_registers = true;
        board_unlock();
        configure_sensors();
    }
}

static void init_i2c_bus(const SensorConfig *sensor) {
    i2c_config_t config = {
        .mode = I2C_MODE_MASTER,
        .sda_io_num = sensor->pins[0],
        .scl_io_num = sensor->pins[1],
        .sda_pullup_en = true,
        .scl_pullup_en = true,
        .master.clk_speed = I2C_CLOCK_HZ,
    };
    ESP_ERROR_CHECK(i2c_param_config(sensor->bus, &config));
    ESP_ERROR_CHECK(i2c_driver_install(sensor->bus, I2C_MODE_MASTER, 0, 0, 0));
}

void acquisition_configure(void) {
    int bus_count = 0; /* buses are numbered in the order of their first sensors */
    for (int s = 0; s < SENSOR_COUNT; s++) {
        const SensorConfig *sensor = &rig.sensors[s];
        if (sensor->bus == bus_count) {
            init_i2c_bus(sensor);
            bus_count++;
        }
        if (sensor->kind == SENSOR_KIND_ADC) {
            ESP_ERROR_CHECK(adc1_config_width(ADC_WIDTH_BIT_12));
            ESP_ERROR_CHECK(
                adc1_config_channel_atten((adc1_channel_t)sensor->address, ADC_ATTEN_DB_12));
        }
    }
    vTaskDelay(STARTUP_DELAY);
    configure_sensors();
    BaseType_t result = xTaskCreatePinnedToCore(run_acquisition_task, "sensors", STACK_BYTES, NULL,
                                                configMAX_PRIORITIES - 2, &task, ACQUISITION_CORE);
    ESP_ERROR_CHECK(result == pdPASS ? ESP_OK : ESP_ERR_NO_MEM);
}

bool IRAM_ATTR acquisition_start_from_isr(void *unused) {
    (void)unused;
    BaseType_t woken = pdFALSE;
    vTaskNotifyGiveFromISR(task, &woken);
    return woken == pdTRUE;
}

void acquisition_take_registers(SensorReading *reading) {
    board_lock();
    __builtin_memcpy(reading->registers, latest_registers, sizeof latest_registers);
    if (!has_new_registers) reading->alarms |= ALARM_FLAG_SENSOR_TIMEOUT;
    has_new_registers = false;
    board_unlock();
}

#endif
